// Loads and stores between a storage format and the lanes that do the arithmetic.
//
// Included inside an instruction set's namespace. `L` describes its lanes:
//   Real, Vec           the arithmetic type, and kWidth of them
//   Floats, Bits, Sums  kWidth floats, kWidth uint32, and an accumulator of doubles
//   load_u16, store_u16, load_half, store_half, sqrt, add_squares
//   load_codes          signed bytes, widened to 16 bits, shifted, masked, and read as float16
//   store_u8, largest   a whole block of 32, and the largest lane

constexpr int64_t size_of(Format format) {
  return format == kFloat64 ? 8 : format == kFloat32 ? 4 : format == kCoded ? 1 : 2;
}

// Tensors may start at any byte.
template <class T>
inline T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// The rounding noise, as eager/noise.py describes it: element i draws scramble(key + i * kGolden).
constexpr uint32_t kGolden = 0x9e3779b1u;

template <class Bits>
inline Bits scramble(Bits x) {
  return (x ^ (x >> 15)) * 0x846ca68bu;
}

inline uint32_t mix(uint32_t x) {
  x = scramble((x ^ (x >> 16)) * 0x7feb352du);
  return x ^ (x >> 16);
}

constexpr uint32_t kHighHalf = 0xffff0000u, kSignBit = 0x80000000u;

template <class L>
inline typename L::Bits lane_numbers() {
  static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<typename L::Bits>(kNumbers);
}

template <class L>
inline typename L::Bits as_bits(typename L::Floats value) {
  return read<typename L::Bits>(&value);
}

template <class L>
inline typename L::Floats as_floats(typename L::Bits bits) {
  return read<typename L::Floats>(&bits);
}

// As the instructions do, these give the second if either is NaN.
template <class T>
inline T smaller(T first, T second) {
  return first < second ? first : second;
}

template <class T>
inline T larger(T first, T second) {
  return first > second ? first : second;
}

// As in eager/noise.py, on float32's bits.
template <class L>
inline typename L::Bits to_uniform(typename L::Bits magnitude, typename L::Bits smallest_normal) {
  return as_bits<L>(as_floats<L>(magnitude) + as_floats<L>(larger(magnitude, smallest_normal)));
}

// bfloat16 is the high half of a float's bits, after a nudge below 2^16 is added to the half that it drops.
// This nudge rounds to nearest, ties to even.
template <class L>
inline typename L::Bits to_nearest(typename L::Floats value) {
  return (as_bits<L>(value) >> 16 & 1u) + 0x7fffu;
}

// A nudge could carry out of a NaN's payload.
template <class L>
inline typename L::Bits without_payload(typename L::Floats value) {
  return value == value ? as_bits<L>(value) : typename L::Bits{} + 0x7fc00000u;
}

// An element's 32 bits of noise give three pairwise independent nudges.
template <class Bits>
inline Bits nudge_for(int op, Bits noise) {
  return op == kFirst ? noise & 0xffffu : op == kParam ? (noise & 0xffffu) ^ noise >> 16 : noise >> 16;
}

// Consecutive elements of each operand, in any mix of formats.
template <class L>
struct Consecutive {
  using Vec = typename L::Vec;
  using Floats = typename L::Floats;
  using Bits = typename L::Bits;
  const Format* format;
  char* const* at;
  int64_t i;
  Bits noise;

  Vec load(int op) const {
    if (format[op] == kFloat32) return read<Floats>(at[op] + 4 * i);
    if (format[op] == kBFloat16) return as_floats<L>(L::load_u16(at[op] + 2 * i) << 16);
    if constexpr (sizeof(typename L::Real) == 8) {
      if (format[op] == kFloat64) return read<double>(at[op] + 8 * i);
    }
    return L::load_half(at[op] + 2 * i);
  }

  void store(int op, Vec value) const { store_nudged(op, value, to_nearest<L>(value)); }

  // bfloat16 is rounded stochastically: to nearest, a moment times 0.999 would never change.
  void store_moment(int op, Vec value) const { store_nudged(op, value, nudge_for(op, noise)); }

  // eager/masters.py is the specification of the masters.
  Vec load_weight() const {
    if (format[kMaster] == kAbsent) return load(kParam);
    const Floats weight = load(kParam);
    if (format[kMaster] == kRemainder) {
      const Bits remainder = (L::load_u16(at[kMaster] + 2 * i) ^ 0x8000u) - 0x8000u;
      const Floats master = as_floats<L>(as_bits<L>(weight) + remainder);
      return master == master ? master : weight;
    }
    const Floats master = read<Floats>(at[kMaster] + 4 * i);
    return rounded(master) == weight ? master : weight;
  }

  void store_weight(Vec value, bool stochastic) const {
    if (format[kMaster] != kAbsent) return store_with_master(without_payload<L>(value));
    if (!stochastic) return store(kParam, value);
    const Bits nudge = nudge_for(kParam, noise);
    store_nudged(kParam, format[kParam] == kFloat16 ? Vec(to_some_half(value, nudge)) : value, nudge);
  }

 private:
  // Only bfloat16 takes the nudge.
  void store_nudged(int op, Vec value, Bits nudge) const {
    if constexpr (sizeof(typename L::Real) == 8) {
      if (format[op] == kFloat64) return write(at[op] + 8 * i, value);
    }
    const Floats floats = value;
    if (format[op] == kFloat32) return write(at[op] + 4 * i, floats);
    if (format[op] == kFloat16) return L::store_half(at[op] + 2 * i, floats);
    L::store_u16(at[op] + 2 * i, (without_payload<L>(floats) + nudge) >> 16);
  }

  Floats rounded(Floats master) const {
    if (format[kParam] == kBFloat16) return as_floats<L>((as_bits<L>(master) + 0x8000u) & kHighHalf);
    char halves[2 * L::kWidth];
    L::store_half(halves, master);
    return L::load_half(halves);
  }

  void store_with_master(Bits master) const {
    if (format[kMaster] == kRemainder) {
      L::store_u16(at[kMaster] + 2 * i, master & 0xffffu);
    } else {
      write(at[kMaster] + 4 * i, master);
    }
    if (format[kParam] == kFloat16) return L::store_half(at[kParam] + 2 * i, as_floats<L>(master));
    L::store_u16(at[kParam] + 2 * i, (master + 0x8000u) >> 16);
  }

  // One of the two float16 values around this one.
  static Floats to_some_half(Floats value, Bits nudge) {
    const Bits bits = without_payload<L>(value), smallest_normal = Bits{} + (113u << 23);
    const Floats uniform = as_floats<L>((to_uniform<L>(bits & ~kSignBit, smallest_normal) + (nudge >> 3)) & ~0x1fffu);
    return as_floats<L>(as_bits<L>(smaller(uniform * 0.5f, uniform - 0x1p-14f)) | (bits & kSignBit));
  }
};

// The even or the odd elements of bfloat16 operands, held two to a 32-bit lane. This needs no
// shuffles, and no care for NaN: one that came from bfloat16 has no low bits that could carry.
template <class L>
struct Alternate {
  using Vec = typename L::Vec;
  using Bits = typename L::Bits;
  Bits* pairs;
  bool is_high;
  Bits noise;

  Vec load(int op) const { return as_floats<L>(is_high ? pairs[op] & kHighHalf : pairs[op] << 16); }
  Vec load_weight() const { return load(kParam); }

  void store(int op, Vec value) const { store_nudged(op, value, to_nearest<L>(value)); }
  void store_moment(int op, Vec value) const { store_nudged(op, value, nudge_for(op, noise)); }
  void store_weight(Vec value, bool stochastic) const {
    store_nudged(kParam, value, stochastic ? nudge_for(kParam, noise) : to_nearest<L>(value));
  }

 private:
  void store_nudged(int op, Vec value, Bits nudge) const {
    const Bits bits = as_bits<L>(value) + nudge;
    pairs[op] = is_high ? (bits & kHighHalf) | (pairs[op] & ~kHighHalf) : (pairs[op] & kHighHalf) | bits >> 16;
  }
};
