// The prologue of a step. eager/prepare.py is its specification.
#include "launch.h"

namespace fused_optim {
namespace {

#include "operations.h"

struct OneDouble {
  static constexpr int kWidth = 1;
  using Real = double;
  using Vec = double;
  static double sqrt(double value) { return std::sqrt(value); }
};

void find_coefficients(const Rule& rule, const GroupScalars& group, double step, double* coefficients) {
  const Program& program = rule.of_options;
  double* registers = static_cast<double*>(__builtin_alloca(program.register_count * sizeof(double)));
  registers[0] = step;
  std::copy_n(rule.constants, rule.constant_count, std::copy_n(group.options, rule.option_count, registers + 1));
  execute<OneDouble, 1>(program, reinterpret_cast<double(*)[1]>(registers));
  for (int32_t n = 0; n < program.output_count; ++n) coefficients[n] = registers[program.outputs[n]];
}

}  // namespace

void prepare(const Control& control, StepScalars* step_scalars) {
  double clip = 1;
  bool skip = false;
  if (control.sum_squares) {
    const double norm = std::sqrt(*control.sum_squares);
    // A NaN gets no payload, which `Alternate` in access.h relies on.
    if (control.max_norm < INFINITY) {
      clip = std::isnan(norm) ? NAN : std::min(control.max_norm / (norm + kClipEps), 1.0);
    }
    skip = control.skip_nonfinite && !std::isfinite(norm);
  }
  if (control.opens_step) {
    Skips& skips = *control.skips;
    const bool was_skipped = skips.latest != 0;
    skips = {skips.earlier + was_skipped, was_skipped ? skips.streak + 1 : 0, double(skip)};
  }
  for (int64_t param_index = 0; param_index < control.param_count; ++param_index) {
    const StepScalars last = step_scalars[param_index];
    StepScalars& c = step_scalars[param_index] = {};
    c.clock = last.clock + !skip;
    c.was_nonfinite = std::max(last.is_nonfinite, last.was_nonfinite);
    c.is_undecayed = last.is_undecayed;
    if (skip || control.groups[param_index] < 0) continue;
    const GroupScalars& group = control.group_scalars[control.groups[param_index]];
    c.active = 1;
    const double step = control.steps[param_index] += 1;
    c.grad_scale = group.grad_factor * clip;
    c.decay = 1 - group.lr * group.weight_decay * (1 - c.is_undecayed);
    c.step_size = group.lr / (1 - group.debias * std::pow(group.beta1, step));
    c.beta1 = group.beta1;
    c.one_minus_beta1 = 1 - group.beta1;
    c.beta2 = group.beta2;
    c.one_minus_beta2 = 1 - group.beta2;
    c.root_debias2 = 1 / std::sqrt(1 - group.debias * std::pow(group.beta2, step));
    c.eps = std::max(group.eps, kSmallestEps);
    c.nesterov = group.nesterov;
    c.cautious = group.cautious;
    c.lr = group.lr;
    c.one_minus_ema_decay = 1 - group.ema_decay;
    for (const Rule* rule = control.rules; rule < control.rules + control.rule_count; ++rule) {
      if (group.rule == rule->number) find_coefficients(*rule, group, step, c.coefficients);
    }
  }
}

}  // namespace fused_optim
