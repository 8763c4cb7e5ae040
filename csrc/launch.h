// What Python hands to the kernels. These mirror table.py, line_table.py, rule.py and interface.py, field for field.
#pragma once

// All standard headers come in here, before any file switches its instruction set: their inline
// functions are shared between files, and must run on every CPU.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>
#include <utility>

namespace fused_optim {

// Raise it with any change to this file, here and in cpu/library.py, so that a stale build is refused.
constexpr int kAbiVersion = 10;
constexpr int64_t kChunk = 8192;
constexpr int64_t kTileOuter = 256, kTileInner = 1024;
constexpr double kClipEps = 1e-6;
constexpr double kSmallestEps = 0x1p-110;
template <class Real>
constexpr Real kGuardLimit = Real(sizeof(Real) == 8 ? 0x1p1023 : 0x1p127);

enum Operand { kParam, kGrad, kState0, kState1, kState2, kMatrix, kMaster, kAverage, kOperands };
enum Pass : int32_t { kSumSquares, kAdamW, kMomentumAndNorm, kPack, kApply, kMomentum, kRule, kDirection, kPasses };
enum LinePass : int32_t { kSumAlong, kSumAcross, kSumProducts, kApplyLines, kLinePasses };
enum Norm { kGradientNorm, kUpdateNorm, kWeightNorm, kNorms };
enum Tracking : int32_t { kTracksNothing, kTracksWeights, kTracksEverything };
enum Format : int32_t {
  kAbsent, kFloat32, kBFloat16, kFloat16, kFloat64, kRemainder, kInt8AdamFirst, kInt8AdamSecond, kInt8Momentum
};

enum Op : int32_t {
  kAdd, kSub, kMul, kDiv, kPow, kMax, kMin, kLess, kAtMost, kEqual, kWhere, kSqrt, kAbs, kSign, kLog, kBlend
};
constexpr int kMostOptions = 16, kMostCoefficients = 24;

constexpr bool follows_rule(Pass pass) { return pass == kRule || pass == kDirection; }
constexpr bool is_int8(Format format) { return format >= kInt8AdamFirst; }

// A pass's loops are compiled for one 8-bit format of each moment. A launch with another is refused.
constexpr Format int8_format_of(Pass pass) { return pass == kAdamW ? kInt8AdamFirst : kInt8Momentum; }
constexpr Format later_moments_beside(Format first) { return is_int8(first) ? kInt8AdamSecond : first; }

// A constant for a loop that has run out of registers. Knowing its value, GCC would rebuild the vector in each
// turn, on a port that the arithmetic needs. From memory it costs only a load.
template <uint32_t kValue>
inline uint32_t in_memory = kValue;

struct Segment {
  int64_t param_index, numel, first_chunk, ndim, first_dim, dense, noise_id;
  double gain;
  int64_t tensor[kOperands];
  int64_t byte_offset[kOperands];
};

struct Dim {
  int64_t size;
  int64_t stride[kOperands];
};

struct GroupScalars {
  double lr, weight_decay, beta1, beta2, eps, grad_factor, debias, nesterov, cautious, ema_decay, rule;
  double options[kMostOptions];
};

struct Skips {
  double earlier, streak, latest;
};

// A program's first registers hold its inputs, and are never written.
struct Instruction {
  Op op;
  int32_t result, arguments[4];
};

struct Program {
  const Instruction* instructions;
  const int32_t* outputs;
  int32_t instruction_count, output_count, register_count;
};

struct Rule {
  Program of_options, of_elements;
  const double* constants;
  int32_t constant_count, option_count, number;
};

struct Control {
  const GroupScalars* group_scalars;
  const int64_t* groups;
  float* steps;
  const double* sum_squares;  // null if it was not measured
  Skips* skips;
  double max_norm;
  int64_t param_count, skip_nonfinite, opens_step;
  const Rule* rules;
  int64_t rule_count;
};

struct StepScalars {
  double active, clock, grad_scale, decay, step_size;
  double beta1, one_minus_beta1, beta2, one_minus_beta2, root_debias2, eps, nesterov, cautious;
  double lr, one_minus_ema_decay, is_nonfinite, was_nonfinite, is_undecayed;
  double coefficients[kMostCoefficients];
};

struct Place {
  int64_t matrix, outer_start, outer_step, inner_start, inner_step, along_layer, across_layer, products_layer;
};

struct Lines {
  const Place* places;
  const void* outer_factors;
  const void* inner_factors;
  double* numbers;
  int64_t layer_size;
  LinePass pass;
  int32_t updates_moments;
};

struct Launch {
  const Segment* segments;
  const Dim* dims;
  const int32_t* chunk_segments;
  char* const* addresses;
  StepScalars* step_scalars;
  double* chunk_sums;
  double* segment_sums;
  double* norm_sums;  // kNorms x chunk_count
  Skips* skips;       // if it is not null, the passes guard against gradients that are not finite
  char* matrices;
  double matrix_scale;
  int64_t segment_count, chunk_count;
  Format formats[kOperands];
  Pass pass;
  int32_t stochastic;
  Tracking tracking;
  const Lines* lines;  // if it is not null, its pass runs
  const Rule* rule;    // for kRule and kDirection
};

// Several threads may raise one flag.
inline void raise_flag(double& flag) {
  double one = 1;
  __atomic_store(&flag, &one, __ATOMIC_RELAXED);
}

void prepare(const Control& control, StepScalars* step_scalars);

// Copies the part below the diagonal of one band of a square matrix's rows to above it.
constexpr int64_t kBand = 16;  // rows, whose mirror image in float32 fills whole cache lines
void mirror_band(void* matrix, int64_t side, int64_t element_size, int64_t band);

// Runs chunks [begin, end) of a launch. There is one for each instruction set.
using Kernel = void(const Launch& launch, int64_t begin, int64_t end);
Kernel run_portable, run_float64, run_avx2, run_avx512, run_neon;

}  // namespace fused_optim
