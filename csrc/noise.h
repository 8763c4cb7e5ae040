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

// An element's 32 bits of noise give three pairwise independent nudges: two for its moments, one for its weight.
template <class Bits>
inline Bits nudge_for(int op, Bits noise) {
  return op == kState0 ? noise & 0xffffu : noise >> 16;
}

template <class L>
inline typename L::Bits weight_nudge(typename L::Bits noise, typename L::Floats salt) {
  return (noise & 0xffffu) ^ (noise ^ L::high_times(as_bits<L>(salt), in_memory<kGolden>)) >> 16;
}

// One of the two float16 values around this one.
template <class L>
inline typename L::Floats to_some_half(typename L::Floats value, typename L::Bits nudge) {
  using Bits = typename L::Bits;
  const Bits bits = as_bits<L>(value);
  // No payload of a NaN may carry.
  const auto magnitude = as_floats<L>(smaller(bits & ~kSignBit, Bits{} + in_memory<0x7fc00000u>));
  // A subnormal moves up to the first binade, which has the same spacing.
  const auto offset = magnitude < 0x1p-14f ? typename L::Floats{} + 0x1p-14f : typename L::Floats{};
  const auto rounded = as_floats<L>((as_bits<L>(magnitude + offset) + (nudge >> 3)) & in_memory<~0x1fffu>);
  return as_floats<L>(as_bits<L>(rounded - offset) | (bits & in_memory<kSignBit>));
}
