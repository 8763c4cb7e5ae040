#if defined(__aarch64__)
#include <arm_neon.h>

#include "launch.h"

namespace fused_optim {
namespace {

#include "walk.h"

struct Lanes {
  static constexpr int kWidth = 4;
  using Real = float;
  typedef float Vec __attribute__((vector_size(16)));
  typedef uint32_t Bits __attribute__((vector_size(16)));
  using Floats = Vec;
  struct Sums {
    float64x2_t low, high;
  };

  static Bits load_u16(const char* from) { return Bits(vmovl_u16(read<uint16x4_t>(from))); }
  static void store_u16(char* to, Bits value) { write(to, vmovn_u32(uint32x4_t(value))); }
  static Bits high_halves(Bits first, Bits second) { return Bits(vsriq_n_u32(uint32x4_t(second), uint32x4_t(first), 16)); }
  static Bits high_times(Bits value, uint32_t factor) {
    return Bits(vmulq_u16(uint16x8_t(value), uint16x8_t(vdupq_n_u32(factor << 16))));
  }
  template <bool kSigned, bool kInPairs>
  static void store_codes(char* to, const Bits* codes, const Bits* values) {
    for (int n = 0; n < 8; n += 2) {
      const Bits first = marked<kSigned>(codes[n], values[n]), second = marked<kSigned>(codes[n + 1], values[n + 1]);
      if (kInPairs) {
        store_u16(to + kWidth * n, first | second << 8);
      } else {
        write(to + kWidth * n, vmovn_u16(vcombine_u16(vmovn_u32(uint32x4_t(first)), vmovn_u32(uint32x4_t(second)))));
      }
    }
  }
  static std::pair<uint32_t, uint32_t> largest(Bits first, Bits second) {
    return {vmaxvq_u32(uint32x4_t(first)), vmaxvq_u32(uint32x4_t(second))};
  }
  static Vec load_half(const char* from) { return Vec(vcvt_f32_f16(read<float16x4_t>(from))); }
  static void store_half(char* to, Vec value) { write(to, vcvt_f16_f32(float32x4_t(value))); }
  static Vec sqrt(Vec value) { return Vec(vsqrtq_f32(float32x4_t(value))); }
  static bool all_below(Vec value, float limit) { return vminvq_u32(vcltq_f32(float32x4_t(value), vdupq_n_f32(limit))); }
  static Vec plus_square(Vec sum, Vec value) { return Vec(vfmaq_f32(float32x4_t(sum), float32x4_t(value), float32x4_t(value))); }
  static void add_squares(Sums& sums, Vec value) {
    const float64x2_t low = vcvt_f64_f32(vget_low_f32(float32x4_t(value)));
    const float64x2_t high = vcvt_high_f64_f32(float32x4_t(value));
    sums.low += low * low;
    sums.high += high * high;
  }
};

}  // namespace

void run_neon(const Launch& launch, int64_t begin, int64_t end) { run<Lanes>(launch, begin, end); }

}  // namespace fused_optim
#endif
