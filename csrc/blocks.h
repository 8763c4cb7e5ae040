// 8-bit moments, to and from float32. codes.py has the formats, and eager/blocks.py is the specification.
// Included inside an instruction set's namespace, after codecs.h.

constexpr int64_t kBlock = 32;
constexpr int64_t kDecoded = 1024;  // the elements of a moment that are held as float32 at a time
constexpr uint32_t kSmallestScale = 21, kInfiniteScale = 255;

template <int kMantissaBits, bool kIsSigned, uint32_t kItsBinades, uint32_t kLimitExponent>
struct Code {
  static constexpr bool kSigned = kIsSigned;
  static constexpr int kDropped = 23 - kMantissaBits, kToHalf = 10 - kMantissaBits;
  static constexpr uint16_t kInHalf = kSigned ? 0x8000 | 0x7f << kToHalf : 0xff << kToHalf;
  static constexpr uint32_t kBinades = kItsBinades, kLimit = (127 + kLimitExponent) << 23;
};
using AdamFirst = Code<3, true, 16, 63>;
using AdamSecond = Code<3, false, 31, 126>;
using Momentum = Code<5, true, 4, 115>;

// Decodes `count` elements, `stride` apart, from number `offset` of a tensor.
template <class L, class C>
void decode(const char* codes, const uint8_t* scales, uint64_t offset, int64_t stride, int64_t count, float* to) {
  const auto scale_at = [&](uint64_t element) {
    const uint32_t bits = uint32_t(scales[element / kBlock]) << 23;
    return read<float>(&bits);
  };
  while (count > 0) {
    if (stride == 1 && offset % kBlock == 0 && count >= kBlock) {
      for (; count >= kBlock; count -= kBlock, offset += kBlock, to += kBlock) {
        __builtin_prefetch(codes + offset + kDecoded);
        const float scale = scale_at(offset);
        for (int i = 0; i < kBlock; i += L::kWidth) {
          write(to + i, L::load_codes(codes + offset + i, C::kToHalf, C::kInHalf) * scale);
        }
      }
    } else {
      const char alone[L::kWidth] = {codes[offset]};
      const typename L::Floats values = L::load_codes(alone, C::kToHalf, C::kInHalf);
      *to++ = read<float>(&values) * scale_at(offset);
      --count, offset += stride;
    }
  }
}

// The rounding noise of `count` elements from number `position`, which all moments share.
template <class L>
void draw_noise(uint32_t key, int64_t position, int64_t count, uint32_t* to) {
  typename L::Bits counter = (lane_numbers<L>() + uint32_t(position)) * kGolden + key;
  for (int64_t i = 0; i < count; i += L::kWidth, counter += uint32_t(L::kWidth) * kGolden) {
    write(to + i, scramble(counter));
  }
}

template <class L, class C>
inline typename L::Bits magnitude_at(const float* from) {
  return read<typename L::Bits>(from) & (C::kSigned ? ~kSignBit : ~0u);
}

// Writes each block's scale, and the bits of its smallest normal value. It saturates `values`.
template <class L, class C>
inline void choose_scales(float* values, int64_t blocks, uint8_t* scales, uint32_t* bases) {
  uint32_t largest[kDecoded / kBlock], of_all = 0;
  for (int64_t block = 0; block < blocks; ++block) {
    typename L::Bits most = magnitude_at<L, C>(values + block * kBlock);
    for (int i = L::kWidth; i < kBlock; i += L::kWidth) {
      most = larger(most, magnitude_at<L, C>(values + block * kBlock + i));
    }
    largest[block] = L::largest(most);
  }
  for (int64_t block = 0; block < blocks; ++block) {
    const uint32_t top = (smaller(largest[block], C::kLimit) + (1u << C::kDropped) - 1) >> 23;
    const uint32_t scale = larger(top + 16, kSmallestScale + C::kBinades) - C::kBinades;
    scales[block] = C::kSigned && largest[block] >= 0x7f800000u ? kInfiniteScale : scale;
    bases[block] = (scale - 14) << 23;
    of_all = larger(of_all, largest[block]);
  }
  for (int64_t i = 0; of_all > C::kLimit && i < blocks * kBlock; ++i) {
    const uint32_t bits = read<uint32_t>(values + i);
    write(values + i, smaller(bits & ~kSignBit, C::kLimit) | (C::kSigned ? bits & kSignBit : 0));
  }
}

// Encodes `count` elements that start a block, and pads `values` to its end. `meanwhile` runs for each block.
template <class L, class C, class Action>
void encode(float* values, const uint32_t* noise, int64_t count, char* codes, uint8_t* scales, Action meanwhile) {
  using Bits = typename L::Bits;
  const int64_t blocks = (count + kBlock - 1) / kBlock;
  std::fill(values + count, values + blocks * kBlock, 0.0f);
  uint32_t bases[kDecoded / kBlock];
  choose_scales<L, C>(values, blocks, scales, bases);

  char last[kBlock];
  for (int64_t block = 0; block < blocks; ++block, values += kBlock, noise += kBlock, codes += kBlock) {
    meanwhile(block * kBlock);
    const Bits base = Bits{} + bases[block];
    Bits found[kBlock / L::kWidth];
    for (int i = 0; i < kBlock; i += L::kWidth) {
      const Bits magnitude = magnitude_at<L, C>(values + i);
      const Bits half_of_noise = C::kSigned ? read<Bits>(noise + i) & 0xffffu : read<Bits>(noise + i) >> 16;
      const Bits nudge = (half_of_noise << (C::kDropped - 16)) - base;
      const Bits code = (to_uniform<L>(magnitude, base) + nudge) >> C::kDropped;
      found[i / L::kWidth] = C::kSigned ? code | (read<Bits>(values + i) >> 24 & 0x80u)
                                        : larger(code, smaller(magnitude, Bits{} + 1u));
    }
    L::store_u8(block < count / kBlock ? codes : last, found);
  }
  std::memcpy(codes - kBlock, last, count % kBlock);
}
