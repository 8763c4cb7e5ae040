// Runs every pass with -DKERNEL=run_... and with the portable path, and requires the same bytes.
// It needs no Python, so it also runs under an emulator.
#include <cstdio>
#include <numeric>
#include <random>
#include <tuple>
#include <vector>

#include "launch.h"

using namespace fused_optim;

constexpr int64_t kInner = 1037, kOuter = 9;  // odd runs, in two chunks
using Memory = std::vector<std::vector<uint16_t>>;

// Each 16-bit word is a modest, finite number as float16, as bfloat16 and as the top of a float32, and
// each of its bytes is a valid code. Each operand is followed by the scales that it would have in 8 bits.
// The gradient of `spoilt` memory has a few words that are NaN in each of those formats.
Memory random_memory(bool is_spoilt) {
  std::mt19937 random(1);
  Memory memory(2 * kOperands, std::vector<uint16_t>(8 * kInner * kOuter));
  for (int op = 0; op < kOperands; ++op) {
    const bool is_square = op == kState1 || op == kState2;
    for (uint16_t& word : memory[2 * op]) {
      word = ((0x3c00 + random() % 0x400) & ~8) | (is_square ? 0 : random() & 0x8000);
    }
    for (uint16_t& word : memory[2 * op + 1]) word = 0x7878 + (random() & 0x0303);
  }
  for (int word = 101; is_spoilt && word < 9000; word += 2222) memory[2 * kGrad][word] = 0x7fff;
  return memory;
}

double run(Kernel* kernel, Memory& memory, Launch launch, int64_t inner_stride, int64_t gap, double* norm_sums,
           Skips& skips) {
  Segment segment{0, kInner * kOuter, 0, 2, 0, 0, 7, 1.5, {0, 2, 4, 6, 8, 10, 12, 14}, {}};
  Dim dims[] = {{kInner, {}}, {kOuter, {}}};
  char* addresses[2 * kOperands];
  for (int op = 0; op < kOperands; ++op) {
    dims[0].stride[op] = op == kGrad ? inner_stride : 1;
    dims[1].stride[op] = kInner * dims[0].stride[op] + (is_int8(launch.formats[op]) ? 0 : gap);
  }
  for (int i = 0; i < 2 * kOperands; ++i) addresses[i] = reinterpret_cast<char*>(memory[i].data());
  const int32_t chunk_segments[] = {0, 0};
  StepScalars step_scalars{1, 3, 0.7, 0.99, 0.1, 0.9, 0.1, 0.95, 0.05, 2.5, 1e-8, 1, double(gap == 0), 0.1, 0.25};
  step_scalars.coefficients[0] = 0.75, step_scalars.coefficients[1] = 0.25;
  double chunk_sums[2], segment_sum = 4;
  launch.segments = &segment;
  launch.dims = dims;
  launch.chunk_segments = chunk_segments;
  launch.addresses = addresses;
  launch.step_scalars = &step_scalars;
  launch.chunk_sums = chunk_sums;
  launch.segment_sums = &segment_sum;
  launch.norm_sums = norm_sums;
  launch.skips = launch.skips ? &skips : nullptr;
  launch.chunk_count = 2;
  launch.tracking = gap ? kTracksEverything : kTracksNothing;
  launch.matrices = addresses[2 * kMatrix];
  launch.matrix_scale = 2;
  if (!launch.lines) return kernel(launch, 0, 2), chunk_sums[0] + chunk_sums[1];

  // The same two chunks are two tiles.
  const Place place{0, 0, 1, 0, 1, 0, 0, 0};
  std::vector<float> factors(kInner);
  for (int64_t i = 0; i < kInner; ++i) factors[i] = 1 + i % 7 * 0.125f;
  std::vector<double> numbers(2 * kInner, launch.lines->pass == kApplyLines ? 0.5 : 0);
  const Lines lines{&place, factors.data(), factors.data(), numbers.data(), kInner, launch.lines->pass, launch.lines->updates_moments};
  launch.lines = &lines;
  kernel(launch, 0, 2);
  return lines.pass == kApplyLines ? 0 : std::inner_product(numbers.begin(), numbers.end(), numbers.begin(), 0.0);
}

bool agree(const Launch& launch, int64_t inner_stride, int64_t gap) {
  static const Memory memories[] = {random_memory(false), random_memory(true)};
  const Memory& start = memories[launch.skips != nullptr];
  Skips skips{}, expected_skips{};
  Memory ours = start, portable = start;
  double norms[2 * kNorms] = {}, expected_norms[2 * kNorms] = {};
  const double sum = run(KERNEL, ours, launch, inner_stride, gap, norms, skips);
  const double expected = run(run_portable, portable, launch, inner_stride, gap, expected_norms, expected_skips);
  for (int i = 0; i < 2 * kNorms; ++i) {
    const double tolerance = i < 2 * kUpdateNorm ? 1e-12 : 2e-6;  // sums in float64, and in float32
    if (norms[i] == expected_norms[i]) continue;  // a float16 weight may have overflowed
    if (launch.skips && std::isnan(norms[i]) && std::isnan(expected_norms[i])) continue;
    if (!(std::fabs(norms[i] - expected_norms[i]) <= tolerance * expected_norms[i])) return false;
  }
  if (launch.skips) return skips.latest == 1 && expected_skips.latest == 1 && ours == portable && portable != start;
  const bool did_something = expected > 0 || portable != start;
  return did_something && ours == portable && std::fabs(sum - expected) <= 1e-12 * expected;
}

struct Weights {
  Format param, master;
  bool stochastic;
};
constexpr Weights kWeights[] = {{kFloat32, kAbsent, false},   {kBFloat16, kAbsent, false},    {kBFloat16, kAbsent, true},
                                {kBFloat16, kFloat32, false}, {kBFloat16, kRemainder, false}, {kFloat16, kAbsent, false},
                                {kFloat16, kAbsent, true},    {kFloat16, kFloat32, false}};

// Every operation. Registers 0 to 5 are the gradient, three moments and two coefficients.
constexpr Instruction kInstructions[] = {
    {kBlend, 6, {4, 1, 5, 0}}, {kAbs, 7, {0}},       {kMax, 7, {7, 2}},      {kSqrt, 8, {7}},     {kAdd, 8, {8, 4}},
    {kDiv, 8, {6, 8}},         {kSign, 9, {0}},      {kLess, 10, {0, 1}},    {kWhere, 8, {10, 8, 9}}, {kAtMost, 10, {1, 0}},
    {kSub, 8, {8, 10}},        {kEqual, 10, {9, 9}}, {kMul, 8, {8, 10}},     {kPow, 9, {7, 5}},   {kMin, 9, {9, 3}}};
constexpr int32_t kOutputs[] = {8, 6, 7, 9};
constexpr Rule kEveryOperation{{nullptr, nullptr, 0, 2, 0}, {kInstructions, kOutputs, 15, 4, 11}};

int main() {
  int launches = 0;
  for (Pass pass : {kSumSquares, kAdamW, kMomentumAndNorm, kPack, kApply, kMomentum, kRule, kDirection}) {
    for (auto [param, master, stochastic] : kWeights) {
      for (Format state : {kFloat32, kBFloat16, int8_format_of(pass)}) {
        if (pass == kMomentum && !is_int8(state)) continue;
        for (Format matrix : {kFloat32, kBFloat16, kFloat16}) {
          Launch launch{};
          const Format grad = matrix == kFloat32 ? kFloat32 : param, second = later_moments_beside(state);
          const Format peak = matrix == kFloat16 && !follows_rule(pass) ? kAbsent : second;
          const Format formats[] = {param, grad, state, second, peak, matrix, master, stochastic ? kAbsent : kFloat32};
          std::copy_n(formats, kOperands, launch.formats);
          launch.pass = pass;
          launch.rule = &kEveryOperation;
          launch.stochastic = stochastic;
          for (auto [inner_stride, gap] : {std::pair{1, 0}, {1, 3}, {2, 0}}) {
            if (!agree(launch, inner_stride, gap)) {
              std::printf("pass %d differs with formats %d, %d, %d, %d\n", pass, param, master, state, matrix);
              return 1;
            }
            ++launches;
          }
          if (pass == kAdamW || pass == kRule || pass == kMomentum || (pass == kMomentumAndNorm && !is_int8(state))) {
            Skips guarding;
            launch.skips = &guarding;
            if (!agree(launch, 1, 3)) return std::printf("the guard of pass %d differs with %d, %d\n", pass, param, state);
            ++launches;
          }
        }
      }
    }
  }
  for (LinePass pass : {kSumAlong, kSumAcross, kSumProducts, kApplyLines}) {
    for (auto [param, master, stochastic] : kWeights) {
      // A slot, Adam's quotient and a momentum.
      for (auto [first, second, matrix] : {std::tuple{kAbsent, kAbsent, kFloat16},
                                           {kInt8AdamFirst, kInt8AdamSecond, kAbsent},
                                           {kBFloat16, kBFloat16, kAbsent},
                                           {kFloat32, kAbsent, kAbsent}}) {
        Launch launch{};
        Lines lines{nullptr, nullptr, nullptr, nullptr, 0, pass, 0};
        const Format formats[] = {param, param, first, second, kAbsent, matrix, master, kFloat32};
        std::copy_n(formats, kOperands, launch.formats);
        launch.pass = kApply;
        launch.stochastic = stochastic;
        launch.lines = &lines;
        if (!agree(launch, 1 + stochastic, 3)) return std::printf("line pass %d differs with %d, %d\n", pass, param, first);
        ++launches;
        if (pass == kApplyLines || first == kAbsent || is_int8(first)) continue;
        lines.updates_moments = 1;
        if (!agree(launch, 1 + stochastic, 3)) return std::printf("line pass %d moves %d, %d otherwise\n", pass, param, first);
        ++launches;
      }
    }
  }
  std::printf("%d launches agree\n", launches);
}
