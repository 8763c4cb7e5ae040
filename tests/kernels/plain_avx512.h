// The intrinsics that csrc/avx512.cpp uses, as GCC's generic vectors, which run on any CPU.
#include <algorithm>
#include <cmath>

template <class T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T, int kCount>
using Vector = typename VectorOf<T, kCount * sizeof(T)>::type;

using __m128i = Vector<long long, 2>;
using __m256 = Vector<float, 8>;
using __m256d = Vector<double, 4>;
using __m256i = Vector<long long, 4>;
using __m512 = Vector<float, 16>;
using __m512d = Vector<double, 8>;
using __m512i = Vector<long long, 8>;
using Halves = Vector<_Float16, 16>;
using Bytes = Vector<signed char, 16>;
using Shorts = Vector<unsigned short, 16>;
using Ints = Vector<unsigned, 16>;
constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

inline __m512i _mm512_cvtepu16_epi32(__m256i x) { return __m512i(__builtin_convertvector(Shorts(x), Ints)); }
inline __m256i _mm512_cvtepi32_epi16(__m512i x) { return __m256i(__builtin_convertvector(Ints(x), Shorts)); }
inline __m128i _mm512_cvtepi32_epi8(__m512i x) { return __m128i(__builtin_convertvector(Ints(x), Bytes)); }
inline __m256i _mm256_cvtepi8_epi16(__m128i x) { return __m256i(__builtin_convertvector(Bytes(x), Shorts)); }
inline __m512 _mm512_cvtph_ps(__m256i x) { return __builtin_convertvector(Halves(x), __m512); }
inline __m256i _mm512_cvtps_ph(__m512 x, int) { return __m256i(__builtin_convertvector(x, Halves)); }
inline __m512d _mm512_cvtps_pd(__m256 x) { return __builtin_convertvector(x, __m512d); }

inline __m256d _mm512_extractf64x4_pd(__m512d x, int half) {
  return __m256d{x[4 * half], x[4 * half + 1], x[4 * half + 2], x[4 * half + 3]};
}
inline __m256 _mm512_castps512_ps256(__m512 x) { return __m256(_mm512_extractf64x4_pd(__m512d(x), 0)); }

inline __m512 _mm512_sqrt_ps(__m512 x) {
  for (int lane = 0; lane < 16; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

inline unsigned _mm512_reduce_max_epu32(__m512i x) {
  unsigned most = 0;
  for (int lane = 0; lane < 16; ++lane) most = std::max(most, Ints(x)[lane]);
  return most;
}
