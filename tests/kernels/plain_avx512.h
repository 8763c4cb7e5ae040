// The intrinsics that csrc/avx512.cpp uses, as GCC's generic vectors, which run on any CPU.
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

inline __m512 _mm512_set1_ps(float x) { return __m512{} + x; }

inline unsigned short _mm512_cmpnlt_ps_mask(__m512 x, __m512 y) {
  unsigned short mask = 0;
  for (int lane = 0; lane < 16; ++lane) mask |= !(x[lane] < y[lane]) << lane;
  return mask;
}

inline __m512 _mm512_fmadd_ps(__m512 x, __m512 y, __m512 z) {
  for (int lane = 0; lane < 16; ++lane) z[lane] = std::fma(x[lane], y[lane], z[lane]);
  return z;
}

inline __m256i _mm512_extracti64x4_epi64(__m512i x, int half) {
  return __m256i(_mm512_extractf64x4_pd(__m512d(x), half));
}
inline __m256i _mm512_castsi512_si256(__m512i x) { return _mm512_extracti64x4_epi64(x, 0); }
inline __m128i _mm256_extracti128_si256(__m256i x, int half) { return __m128i{x[2 * half], x[2 * half + 1]}; }
inline __m128i _mm256_castsi256_si128(__m256i x) { return _mm256_extracti128_si256(x, 0); }
inline long long _mm_cvtsi128_si64(__m128i x) { return x[0]; }

template <class Register>
inline Register max_of_unsigned(Register x, Register y) {
  using Lanes = Vector<unsigned, sizeof(Register) / sizeof(unsigned)>;
  return Register(Lanes(x) > Lanes(y) ? Lanes(x) : Lanes(y));
}
inline __m512i _mm512_max_epu32(__m512i x, __m512i y) { return max_of_unsigned(x, y); }
inline __m256i _mm256_max_epu32(__m256i x, __m256i y) { return max_of_unsigned(x, y); }
inline __m128i _mm_max_epu32(__m128i x, __m128i y) { return max_of_unsigned(x, y); }

// Within each four lanes, two of x from `first` on alternate with those of y.
inline __m512i interleaved(__m512i x, __m512i y, int first) {
  Ints found;
  for (int lane = 0; lane < 16; ++lane) found[lane] = Ints(lane % 2 ? y : x)[lane / 4 * 4 + first + lane % 4 / 2];
  return __m512i(found);
}
inline __m512i _mm512_unpacklo_epi32(__m512i x, __m512i y) { return interleaved(x, y, 0); }
inline __m512i _mm512_unpackhi_epi32(__m512i x, __m512i y) { return interleaved(x, y, 2); }

inline __m128i _mm_shuffle_epi32(__m128i x, int order) {
  Vector<unsigned, 4> found;
  for (int lane = 0; lane < 4; ++lane) found[lane] = Vector<unsigned, 4>(x)[order >> 2 * lane & 3];
  return __m128i(found);
}
