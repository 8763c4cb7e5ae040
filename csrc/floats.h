// Loads and stores between a storage format and the lanes that do the arithmetic.
//
// Included inside an instruction set's namespace. `L` describes its lanes:
//   Real, Vec           the arithmetic type, and kWidth of them
//   Floats, Bits, Sums  kWidth floats, kWidth uint32, and an accumulator of doubles
//   load_u16, store_u16, load_half, store_half, sqrt, add_squares
//   all_below           whether every lane is below a limit, which NaN is not
//   plus_square         sum + value², which may be fused
//   high_halves         those of two vectors, side by side in each lane
//   high_times          the high half of each lane times a factor, with zeros below it
//   largest             the largest lane of each of two vectors
//   store_codes         a block of 8-bit codes, each as `marked` gives it, from consecutive vectors or from pairs

constexpr int64_t size_of(Format format) {
  return format == kFloat64 ? 8 : format == kFloat32 ? 4 : is_int8(format) ? 1 : 2;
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

// For the large parts of a loop's body. Clang's `flatten` inlines only a function's own calls.
#define ALWAYS_INLINE __attribute__((always_inline)) inline

inline bool rarely(bool condition) { return __builtin_expect(condition, false); }

constexpr uint32_t kHighHalf = 0xffff0000u, kSignBit = 0x80000000u;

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

// bfloat16 is the high half of a float's bits, after a nudge below 2^16 is added to the half that it drops.
// This nudge rounds to nearest, ties to even.
template <class L>
inline typename L::Bits to_nearest(typename L::Floats value) {
  return (as_bits<L>(value) >> 16 & 1u) + 0x7fffu;
}

// A nudge could carry out of a NaN's payload.
template <class L>
inline typename L::Bits without_payload(typename L::Floats value) {
  return value == value ? as_bits<L>(value) : typename L::Bits{} + in_memory<0x7fc00000u>;
}

// Element i and those after it.
template <class L>
inline typename L::Vec load_float(Format format, const char* at, int64_t i) {
  if (format == kFloat32) return read<typename L::Floats>(at + 4 * i);
  if (format == kBFloat16) return as_floats<L>(L::load_u16(at + 2 * i) << 16);
  if constexpr (sizeof(typename L::Real) == 8) {
    if (format == kFloat64) return read<double>(at + 8 * i);
  }
  return L::load_half(at + 2 * i);
}

// Returns what it has stored. Only bfloat16 takes the nudge.
template <class L>
inline typename L::Vec store_float(Format format, char* at, int64_t i, typename L::Vec value, typename L::Bits nudge) {
  if constexpr (sizeof(typename L::Real) == 8) {
    if (format == kFloat64) return write(at + 8 * i, value), value;
  }
  const typename L::Floats floats = value;
  if (format == kFloat32) return write(at + 4 * i, floats), floats;
  if (format == kFloat16) return L::store_half(at + 2 * i, floats), L::load_half(at + 2 * i);
  const typename L::Bits bits = without_payload<L>(floats) + nudge;
  L::store_u16(at + 2 * i, bits >> 16);
  return as_floats<L>(bits & kHighHalf);
}
