// 8-bit moments, to and from float32. codes.py has the formats, and eager/blocks.py is the specification.
// Included inside an instruction set's namespace, after codecs.h.

constexpr int64_t kBlock = 32;
constexpr uint32_t kSmallestScale = 7, kNanScale = 255;

template <int kMantissaBits, bool kIsSigned, uint32_t kLimitExponent>
struct Code {
  static constexpr bool kSigned = kIsSigned;
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kBinades = 1u << (8 - kIsSigned - kMantissaBits);
  static constexpr uint32_t kLimit = (127 + kLimitExponent) << 23;
};
using AdamFirst = Code<3, true, 63>;
using AdamSecond = Code<3, false, 126>;
using Momentum = Code<5, true, 126>;

struct OneLane {
  using Bits = uint32_t;
  using Floats = float;
};

template <class L, class C>
inline typename L::Bits decoded(typename L::Bits codes, uint32_t scale) {
  using Bits = typename L::Bits;
  const Bits base = Bits{} + (scale << 23 | uint32_t(scale == kNanScale) << 22);
  const Bits magnitude = from_uniform<L>(((C::kSigned ? codes & 0x7fu : codes) << C::kDropped) + base, base);
  return C::kSigned ? magnitude | (codes << 24 & kSignBit) : magnitude;
}

// Decodes `count` elements, `stride` apart, from number `offset` of a tensor.
template <class L, class C>
void decode(const char* codes, const uint8_t* scales, int64_t offset, int64_t stride, int64_t count, float* to) {
  for (const float* end = to + count; to < end;) {
    const uint32_t scale = scales[uint64_t(offset) / kBlock];
    if (stride == 1 && offset % kBlock == 0 && end - to >= kBlock) {
      for (int i = 0; i < kBlock; i += L::kWidth) write(to + i, decoded<L, C>(L::load_u8(codes + offset + i), scale));
      to += kBlock, offset += kBlock;
    } else {
      write(to++, decoded<OneLane, C>(uint8_t(codes[offset]), scale));
      offset += stride;
    }
  }
}

template <class L>
inline typename L::Bits magnitude_at(const float* from) {
  return read<typename L::Bits>(from) & ~kSignBit;
}

template <class L>
inline uint32_t largest_in_block(const float* from) {
  typename L::Bits most = magnitude_at<L>(from);
  for (int i = L::kWidth; i < kBlock; i += L::kWidth) most = larger(most, magnitude_at<L>(from + i));
  return L::largest(most);
}

// Encodes `count` elements, from number `position` of a tensor, which starts a block. It pads `from`.
template <class L, class C, int64_t kMostElements>
void encode(float* from, int64_t position, int64_t count, uint32_t noise_key, char* codes, uint8_t* scales) {
  using Bits = typename L::Bits;
  const int64_t blocks = (count + kBlock - 1) / kBlock;
  std::fill(from + count, from + blocks * kBlock, 0.0f);

  // A loop of its own, so that no block waits for its scale.
  uint32_t bases[kMostElements / kBlock];
  for (int64_t block = 0; block < blocks; ++block) bases[block] = largest_in_block<L>(from + block * kBlock);
  for (int64_t block = 0; block < blocks; ++block) {
    const uint32_t top = (smaller(bases[block], C::kLimit) + (1u << C::kDropped) - 1) >> 23;
    const uint32_t scale = larger(top + 2, kSmallestScale + C::kBinades) - C::kBinades;
    scales[position / kBlock + block] = C::kSigned && bases[block] >= 0x7f800000u ? kNanScale : scale;
    bases[block] = scale << 23;
  }

  char last[kBlock];
  Bits counter = (lane_numbers<L>() + uint32_t(position)) * kGolden + noise_key;
  for (int64_t start = 0; start < count; start += kBlock) {
    const Bits base = Bits{} + bases[start / kBlock];
    Bits found[kBlock / L::kWidth];
    for (int i = 0; i < kBlock / L::kWidth; ++i, counter += uint32_t(L::kWidth) * kGolden) {
      const float* values = from + start + i * L::kWidth;
      const Bits magnitude = smaller(magnitude_at<L>(values), Bits{} + C::kLimit);
      const Bits noise = C::kSigned ? scramble(counter) & 0xffffu : scramble(counter) >> 16;
      const Bits code = (to_uniform<L>(magnitude, base) - base + (noise << (C::kDropped - 16))) >> C::kDropped;
      found[i] = C::kSigned ? code | (read<Bits>(values) >> 24 & 0x80u)
                            : larger(code, smaller(magnitude, Bits{} + 1u));
    }
    L::store_u8(count - start < kBlock ? last : codes + position + start, found);
  }
  std::memcpy(codes + position + count / kBlock * kBlock, last, count % kBlock);
}
