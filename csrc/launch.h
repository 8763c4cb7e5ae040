// What Python hands to the kernels. These mirror table.py and interface.py, field for field.
#pragma once

// All standard headers come in here, before any file switches its instruction set: their inline
// functions are shared between files, and must run on every CPU.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace fused_optim {

// Raise it with any change to this file, here and in cpu/library.py, so that a stale build is refused.
constexpr int kAbiVersion = 2;
constexpr int64_t kChunk = 8192;
constexpr double kClipEps = 1e-6;
constexpr double kSmallestEps = 0x1p-110;

enum Operand { kParam, kGrad, kFirst, kSecond, kPeak, kMatrix, kMaster, kOperands };
enum Pass : int32_t { kSumSquares, kAdamW, kMomentum, kPack, kApply, kAverage };
enum Format : int32_t { kAbsent, kFloat32, kBFloat16, kFloat16, kFloat64, kRemainder, kCoded };

struct Row {
  int64_t owner, numel, first_chunk, ndim, first_dim, dense, noise_id;
  double gain;
  int64_t tensor[kOperands];
  int64_t byte_offset[kOperands];
};

struct Dim {
  int64_t size;
  int64_t stride[kOperands];
};

struct Options {
  double lr, weight_decay, beta1, beta2, eps, grad_factor, debias, nesterov, cautious;
};

struct Control {
  const Options* options;
  const int64_t* groups;
  float* steps;
  const double* sum_squares;  // null if it was not measured
  double max_norm;
  int64_t owners, skip_nonfinite;
};

struct Coefficients {
  double active, step, grad_scale, decay, step_size;
  double beta1, one_minus_beta1, beta2, one_minus_beta2, root_debias2, eps, nesterov, cautious;
};

struct Launch {
  const Row* rows;
  const Dim* dims;
  const int32_t* chunk_rows;
  char* const* addresses;
  const Coefficients* coefficients;
  double* chunk_sums;
  double* row_sums;
  char* matrices;
  double matrix_scale;
  int64_t row_count, chunk_count;
  Format formats[kOperands];
  Pass pass;
  int32_t stochastic;
};

void prepare(const Control& control, Coefficients* coefficients);

// Runs chunks [begin, end) of a launch. There is one for each instruction set.
using Kernel = void(const Launch& launch, int64_t begin, int64_t end);
Kernel run_portable, run_float64, run_avx2, run_avx512, run_neon;

}  // namespace fused_optim
