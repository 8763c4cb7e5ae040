// Counter-based stochastic rounding. eager/noise.py is its specification.
// Included inside an instruction set's namespace, after floats.h.

// Element i draws scramble(key + i * kGolden).
constexpr uint32_t kGolden = 0x9e3779b1u;

template <class Bits>
inline Bits scramble(Bits x) {
  return (x ^ (x >> 15)) * 0x846ca68bu;
}

inline uint32_t mix(uint32_t x) {
  x = scramble((x ^ (x >> 16)) * 0x7feb352du);
  return x ^ (x >> 16);
}

template <class L>
inline typename L::Bits lane_numbers() {
  static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<typename L::Bits>(kNumbers);
}

// On float32's bits.
template <class L>
inline typename L::Bits to_uniform(typename L::Bits magnitude, typename L::Bits smallest_normal) {
  return as_bits<L>(as_floats<L>(magnitude) + as_floats<L>(larger(magnitude, smallest_normal)));
}

// An element's 32 bits of noise give three pairwise independent nudges.
template <class Bits>
inline Bits nudge_for(int op, Bits noise) {
  return op == kState0 ? noise & 0xffffu : op == kParam ? (noise & 0xffffu) ^ noise >> 16 : noise >> 16;
}

// One of the two float16 values around this one.
template <class L>
inline typename L::Floats to_some_half(typename L::Floats value, typename L::Bits nudge) {
  const auto bits = without_payload<L>(value), smallest_normal = typename L::Bits{} + (113u << 23);
  const auto uniform = as_floats<L>((to_uniform<L>(bits & ~kSignBit, smallest_normal) + (nudge >> 3)) & ~0x1fffu);
  return as_floats<L>(as_bits<L>(smaller(uniform * 0.5f, uniform - 0x1p-14f)) | (bits & kSignBit));
}
