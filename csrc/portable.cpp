// One lane at a time, in plain C++: for CPUs without a path of their own, and for float64.
#include "launch.h"

namespace fused_optim {
namespace {

#include "walk.h"

template <class T>
struct Lanes {
  static constexpr int kWidth = 1;
  using Real = T;
  using Vec = T;
  using Floats = float;
  using Bits = uint32_t;
  using Sums = double;

  static Bits load_u16(const char* from) { return read<uint16_t>(from); }
  static void store_u16(char* to, Bits value) { write(to, uint16_t(value)); }
  static Bits high_halves(Bits first, Bits second) { return first >> 16 | (second & kHighHalf); }
  static Bits high_times(Bits value, uint32_t factor) { return (value & kHighHalf) * factor; }
  template <bool kSigned, bool kInPairs>
  static void store_codes(char* to, const Bits* codes, const Bits* values) {
    std::transform(codes, codes + kBlock, values, to, marked<kSigned, Bits>);
  }
  static std::pair<uint32_t, uint32_t> largest(Bits first, Bits second) { return {first, second}; }
  static Vec sqrt(Vec value) { return std::sqrt(value); }
  static bool all_below(Vec value, Real limit) { return value < limit; }
  static Vec plus_square(Vec sum, Vec value) { return sum + value * value; }
  static void add_squares(Sums& sums, double value) { sums += value * value; }

  static Floats load_half(const char* from) {
    const Bits code = load_u16(from), exponent = code >> 10 & 31, fraction = code & 1023;
    const Bits bits = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
    const float magnitude = exponent == 0 ? fraction * 0x1p-24f : read<float>(&bits);
    return code >> 15 ? -magnitude : magnitude;
  }

  static void store_half(char* to, Floats value) {
    const float magnitude = std::fabs(value);
    const Bits bits = read<Bits>(&magnitude);
    Bits code;
    if (magnitude < 0x1p-14f) {
      code = Bits(std::nearbyint(magnitude * 0x1p24f));
    } else if (magnitude < 65520.0f) {
      code = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    } else {
      code = std::isnan(value) ? 0x7e00 : 0x7c00;
    }
    store_u16(to, code | (std::signbit(value) ? 0x8000 : 0));
  }
};

}  // namespace

void run_portable(const Launch& launch, int64_t begin, int64_t end) { run<Lanes<float>>(launch, begin, end); }
void run_float64(const Launch& launch, int64_t begin, int64_t end) { run<Lanes<double>>(launch, begin, end); }

}  // namespace fused_optim
