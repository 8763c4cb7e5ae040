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

// Codes, as the float16 values of which they are some bits.
template <int kCount>
struct alignas(2 * kCount) Widened {
  uint16_t halves[kCount];
};

// With `kInPairs`, the even ones come first, and then the odd ones. Compilers vectorise both loops.
template <class C, bool kInPairs, int kCount>
inline void widen(const char* __restrict codes, Widened<kCount>& __restrict to) {
  using Byte = std::conditional_t<C::kSigned, int8_t, uint8_t>;
  using Word = std::conditional_t<C::kSigned, int16_t, uint16_t>;
  if constexpr (kInPairs) {
#pragma GCC unroll 1
    for (int i = 0; i < kCount / 2; ++i) {
      const uint16_t pair = read<uint16_t>(codes + 2 * i);
      to.halves[i] = Word(pair << 8) >> (8 - C::kToHalf) & C::kInHalf;
      to.halves[i + kCount / 2] = Word(pair) >> (8 - C::kToHalf) & C::kInHalf;
    }
  } else {
#pragma GCC unroll 1
    for (int i = 0; i < kCount; ++i) to.halves[i] = uint16_t(Byte(codes[i])) << C::kToHalf & C::kInHalf;
  }
}

template <class L>
inline typename L::Floats decoded(const uint16_t* halves, uint32_t scale) {
  return L::load_half(reinterpret_cast<const char*>(halves)) * read<float>(&kScales[scale]);
}

template <class L, class C, int kCount>
inline void decode_vectors(const char* codes, uint32_t scale, char* to) {
  Widened<kCount> widened;
  widen<C, /*kInPairs=*/false>(codes, widened);
  for (int i = 0; i < kCount; i += L::kWidth) write(to + i * sizeof(float), decoded<L>(widened.halves + i, scale));
}

// Decodes `count` elements, `stride` apart, from number `offset` of a tensor.
template <class L, class C>
void decode(const char* codes, const uint8_t* scales, uint64_t offset, int64_t stride, int64_t count, char* to) {
  while (count > 0) {
    const uint32_t scale = scales[offset / kBlock];
    int64_t done = stride == 1 ? std::min<int64_t>(count, kBlock - offset % kBlock) : 1;
    if (done == kBlock) {
      decode_vectors<L, C, kBlock>(codes + offset, scale, to);
    } else if (done >= L::kWidth) {
      decode_vectors<L, C, L::kWidth>(codes + offset, scale, to);
      done = L::kWidth;
    } else {
      Widened<1> alone;
      widen<C, /*kInPairs=*/false>(codes + offset, alone);
      const uint16_t halves[L::kWidth] = {alone.halves[0]};
      const auto values = decoded<L>(halves, scale);
      write(to, read<float>(&values));
      done = 1;
    }
    to += done * sizeof(float), count -= done, offset += done * stride;
  }
}

template <class L, class C>
inline typename L::Bits magnitude_of(typename L::Floats value) {
  return C::kSigned ? as_bits<L>(value) & ~kSignBit : as_bits<L>(value);
}

// The largest magnitude that each lane has in a block.
template <class L, class C, class Pending, int kVectors>
inline typename L::Bits peaks(const Pending (&block)[kVectors], int op) {
  typename L::Bits most = magnitude_of<L, C>(block[0].moment(op));
  for (int n = 1; n < kVectors; ++n) most = larger(most, magnitude_of<L, C>(block[n].moment(op)));
  return most;
}

// A first moment's code gets its sign. A positive second moment's never becomes zero.
template <bool kSigned, class Bits>
inline Bits marked(Bits code, Bits value) {
  return kSigned ? code | (value >> 24 & 0x80u) : larger(code, smaller(value, Bits{} + 1u));
}

// Writes a block's codes, and returns its scale.
template <class L, class C, bool kInPairs, class Pending, int kVectors>
inline uint8_t encode(const Pending (&block)[kVectors], int op, uint32_t largest, char* to) {
  using Bits = typename L::Bits;
  Bits magnitudes[kVectors];
  for (int n = 0; n < kVectors; ++n) magnitudes[n] = magnitude_of<L, C>(block[n].moment(op));
  bool is_infinite = false;
  if (rarely(largest > C::kLimit)) {
    for (Bits& magnitude : magnitudes) magnitude = smaller(magnitude, Bits{} + C::kLimit);
    is_infinite = C::kSigned && largest >= 0x7f800000u;
    largest = C::kLimit;
  }
  const uint32_t top = (largest + (1u << C::kDropped) - 1) >> 23;
  const uint32_t scale = larger(top + 16, kSmallestScale + C::kBinades) - C::kBinades;

  // As a float, it is loaded straight into the lanes.
  const Bits base = as_bits<L>(read<float>(&kScales[scale - 14]) - typename L::Floats{});
  Bits codes[kVectors], values[kVectors];
  for (int n = 0; n < kVectors; ++n) {
    const Bits noise = block[n].noise;
    const Bits nudge = C::kSigned ? noise & ((1u << C::kDropped) - 1) : noise >> (32 - C::kDropped);
    codes[n] = (to_uniform<L>(magnitudes[n], base) + (nudge - base)) >> C::kDropped;
    values[n] = C::kSigned ? as_bits<L>(block[n].moment(op)) : magnitudes[n];
  }
  L::template store_codes<C::kSigned, kInPairs>(to, codes, values);
  return is_infinite ? kInfiniteScale : scale;
}
