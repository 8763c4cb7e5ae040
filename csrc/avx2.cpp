#if defined(__x86_64__)
#include <immintrin.h>

#include "launch.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

namespace fused_optim {
namespace {

#include "walk.h"

struct Lanes {
  static constexpr int kWidth = 8;
  using Real = float;
  typedef float Vec __attribute__((vector_size(32)));
  typedef uint32_t Bits __attribute__((vector_size(32)));
  using Floats = Vec;
  struct Sums {
    __m256d low, high;
  };

  static Bits load_u16(const char* from) { return Bits(_mm256_cvtepu16_epi32(read<__m128i>(from))); }
  static void store_u16(char* to, Bits value) {
    const __m256i words = __m256i(value);
    write(to, _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
  }
  static Bits high_halves(Bits first, Bits second) {
    return Bits(_mm256_blend_epi16(__m256i(first >> 16), __m256i(second), 0xaa));
  }
  static Bits high_times(Bits value, uint32_t factor) {
    return Bits(_mm256_mullo_epi16(__m256i(value), _mm256_set1_epi32(factor << 16)));
  }
  static __m256i words(const Bits* two) { return _mm256_packs_epi32(__m256i(two[0]), __m256i(two[1])); }
  template <bool kSigned, bool kInPairs>
  static void store_codes(char* to, const Bits* codes, const Bits* values) {
    // Saturating keeps a value's sign and whether it is zero, so the whole block is marked at once, as bytes.
    const __m256i marks = _mm256_packs_epi16(words(values), words(values + 2));
    __m256i bytes = _mm256_packus_epi16(words(codes), words(codes + 2));
    bytes = kSigned ? bytes | (marks & _mm256_set1_epi8(-128))
                    : _mm256_max_epu8(bytes, _mm256_min_epu8(marks, _mm256_set1_epi8(1)));
    if (!kInPairs) return write(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    const __m128i alternating = _mm_setr_epi8(0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15);
    write(to, _mm256_permute4x64_epi64(_mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(alternating)), 0xd8));
  }
  static std::pair<uint32_t, uint32_t> largest(Bits first, Bits second) {  // as for AVX-512
    const __m256i a = __m256i(first), b = __m256i(second);
    const __m256i both = _mm256_max_epu32(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
    const __m128i half = _mm_max_epu32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
    const uint64_t pair = _mm_cvtsi128_si64(_mm_max_epu32(half, _mm_shuffle_epi32(half, 0x4e)));
    return {uint32_t(pair), uint32_t(pair >> 32)};
  }
  static Vec load_half(const char* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
  static void store_half(char* to, Vec value) { write(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
  static Vec sqrt(Vec value) { return _mm256_sqrt_ps(value); }
  static bool all_below(Vec value, float limit) {
    return !_mm256_movemask_ps(_mm256_cmp_ps(_mm256_set1_ps(limit), value, _CMP_NGT_UQ));
  }
  static Vec plus_square(Vec sum, Vec value) { return sum + value * value; }
  static void add_squares(Sums& sums, Vec value) {
    const __m256d low = _mm256_cvtps_pd(_mm256_castps256_ps128(value));
    const __m256d high = _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1));
    sums.low += low * low;
    sums.high += high * high;
  }
};

}  // namespace

void run_avx2(const Launch& launch, int64_t begin, int64_t end) { run<Lanes>(launch, begin, end); }

}  // namespace fused_optim

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
