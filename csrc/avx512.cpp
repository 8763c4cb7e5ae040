#if defined(__x86_64__)
#include <immintrin.h>

#include "launch.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f"))), apply_to = function)
#else
#pragma GCC target("avx512f")
#endif

namespace fused_optim {
namespace {

#include "walk.h"

struct Lanes {
  static constexpr int kWidth = 16;
  using Real = float;
  typedef float Vec __attribute__((vector_size(64)));
  typedef uint32_t Bits __attribute__((vector_size(64)));
  using Floats = Vec;
  struct Sums {
    __m512d low, high;
  };

  static Bits load_u16(const char* from) { return Bits(_mm512_cvtepu16_epi32(read<__m256i>(from))); }
  static void store_u16(char* to, Bits value) { write(to, _mm512_cvtepi32_epi16(__m512i(value))); }
  static Bits high_halves(Bits first, Bits second) { return first >> 16 | (second & kHighHalf); }
  static Bits high_times(Bits value, uint32_t factor) { return (value & kHighHalf) * factor; }
  template <bool kSigned, bool kInPairs>
  static void store_codes(char* to, const Bits* codes, const Bits* values) {
    const Bits first = marked<kSigned>(codes[0], values[0]), second = marked<kSigned>(codes[1], values[1]);
    if (kInPairs) return store_u16(to, first | second << 8);
    write(to, _mm512_cvtepi32_epi8(__m512i(first)));
    write(to + kWidth, _mm512_cvtepi32_epi8(__m512i(second)));
  }
  static std::pair<uint32_t, uint32_t> largest(Bits first, Bits second) {
    // The first goes in the even lanes and the second in the odd ones, so that one reduction serves both.
    const __m512i a = __m512i(first), b = __m512i(second);
    const __m512i both = _mm512_max_epu32(_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
    const __m256i half = _mm256_max_epu32(_mm512_castsi512_si256(both), _mm512_extracti64x4_epi64(both, 1));
    const __m128i quarter = _mm_max_epu32(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1));
    const uint64_t pair = _mm_cvtsi128_si64(_mm_max_epu32(quarter, _mm_shuffle_epi32(quarter, 0x4e)));
    return {uint32_t(pair), uint32_t(pair >> 32)};
  }
  static Vec load_half(const char* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
  static void store_half(char* to, Vec value) { write(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
  static Vec sqrt(Vec value) { return _mm512_sqrt_ps(value); }
  static bool all_below(Vec value, float limit) { return !_mm512_cmpnlt_ps_mask(value, _mm512_set1_ps(limit)); }
  static Vec plus_square(Vec sum, Vec value) { return _mm512_fmadd_ps(value, value, sum); }
  static void add_squares(Sums& sums, Vec value) {
    const __m512d low = _mm512_cvtps_pd(_mm512_castps512_ps256(value));
    const __m512d high = _mm512_cvtps_pd(__m256(_mm512_extractf64x4_pd(__m512d(value), 1)));
    sums.low += low * low;
    sums.high += high * high;
  }
};

}  // namespace

void run_avx512(const Launch& launch, int64_t begin, int64_t end) { run<Lanes>(launch, begin, end); }

}  // namespace fused_optim

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
