// 8-bit moments, to and from float32. int8_formats.py has the formats, and eager/int8.py is the specification.
// Included inside an instruction set's namespace, after noise.h.

constexpr int64_t kBlock = 32;
constexpr uint32_t kSmallestScale = 21, kInfiniteScale = 255;

template <int kMantissaBits, bool kIsSigned, uint32_t kItsBinades, uint32_t kLimitExponent>
struct Int8Format {
  static constexpr bool kSigned = kIsSigned;
  static constexpr int kDropped = 23 - kMantissaBits, kToHalf = 10 - kMantissaBits;
  static constexpr uint16_t kInHalf = kSigned ? 0x8000 | 0x7f << kToHalf : 0xff << kToHalf;
  static constexpr uint32_t kBinades = kItsBinades, kLimit = (127 + kLimitExponent) << 23;
};
template <Format>
struct Int8;
template <>
struct Int8<kInt8AdamFirst> : Int8Format<3, true, 16, 63> {};
template <>
struct Int8<kInt8AdamSecond> : Int8Format<3, false, 31, 126> {};
template <>
struct Int8<kInt8Momentum> : Int8Format<5, true, 4, 115> {};

// Each scale as float32's bits. Looked up, it reaches the lanes by a load alone.
constexpr auto kScales = [] {
  std::array<uint32_t, 256> bits{};
  for (uint32_t scale = 0; scale < bits.size(); ++scale) bits[scale] = scale << 23;
  return bits;
}();

template <class L, class C>
inline typename L::Floats decoded(const char* codes, uint32_t scale) {
  return L::load_codes(codes, C::kToHalf, C::kInHalf) * read<float>(&kScales[scale]);
}

// Decodes `count` elements, `stride` apart, from number `offset` of a tensor.
template <class L, class C>
void decode(const char* codes, const uint8_t* scales, uint64_t offset, int64_t stride, int64_t count, char* to) {
  while (count > 0) {
    const bool is_vector = stride == 1 && count >= L::kWidth && offset % kBlock <= kBlock - L::kWidth;
    const char alone[L::kWidth] = {codes[offset]};
    const auto values = decoded<L, C>(is_vector ? codes + offset : alone, scales[offset / kBlock]);
    const int64_t done = is_vector ? L::kWidth : 1;
    is_vector ? write(to, values) : write(to, read<float>(&values));
    to += done * sizeof(float), count -= done, offset += done * stride;
  }
}

template <class C, class Io>
inline auto magnitude_of(const Io& io, int op) {
  return C::kSigned ? io.waiting[op] & ~kSignBit : io.waiting[op];
}

// The largest magnitude that each lane has in a block.
template <class L, class C, class Io, int kVectors>
inline typename L::Bits peaks(const Io (&block)[kVectors], int op) {
  typename L::Bits most = magnitude_of<C>(block[0], op);
  for (int i = 1; i < kVectors; ++i) most = larger(most, magnitude_of<C>(block[i], op));
  return most;
}

template <class L, class C, class Io, int kVectors>
inline void encode(const Io (&block)[kVectors], int op, uint32_t largest) {
  using Bits = typename L::Bits;
  Bits magnitudes[kVectors];
  for (int i = 0; i < kVectors; ++i) magnitudes[i] = magnitude_of<C>(block[i], op);
  if (__builtin_expect(largest > C::kLimit, false)) {
    for (Bits& magnitude : magnitudes) magnitude = smaller(magnitude, Bits{} + C::kLimit);
  }
  const uint32_t top = (smaller(largest, C::kLimit) + (1u << C::kDropped) - 1) >> 23;
  const uint32_t scale = larger(top + 16, kSmallestScale + C::kBinades) - C::kBinades;
  block->scales[op][uint64_t(block->i) / kBlock] = C::kSigned && largest >= 0x7f800000u ? kInfiniteScale : scale;

  const Bits base = Bits{} + kScales[scale - 14];
  Bits found[kVectors];
  for (int i = 0; i < kVectors; ++i) {
    const Bits nudge = C::kSigned ? block[i].noise & ((1u << C::kDropped) - 1) : block[i].noise >> (32 - C::kDropped);
    const Bits code = (to_uniform<L>(magnitudes[i], base) + (nudge - base)) >> C::kDropped;
    found[i] = C::kSigned ? code | (block[i].waiting[op] >> 24 & 0x80u) : larger(code, smaller(magnitudes[i], Bits{} + 1u));
  }
  L::store_u8(block->at[op] + block->i, found);
}
