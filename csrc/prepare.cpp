// The prologue of a step. eager/prepare.py is its specification.
#include "launch.h"

namespace fused_optim {

void prepare(const Control& control, Coefficients* coefficients) {
  double clip = 1;
  bool skip = false;
  if (control.sum_squares) {
    const double norm = std::sqrt(*control.sum_squares);
    // A NaN gets no payload, which `Alternate` in codecs.h relies on.
    if (control.max_norm < INFINITY) {
      clip = std::isnan(norm) ? NAN : std::min(control.max_norm / (norm + kClipEps), 1.0);
    }
    skip = control.skip_nonfinite && !std::isfinite(norm);
  }
  for (int64_t owner = 0; owner < control.owners; ++owner) {
    Coefficients& c = coefficients[owner] = {};
    if (skip || control.groups[owner] < 0) continue;
    const Options& options = control.options[control.groups[owner]];
    c.active = 1;
    c.step = control.steps[owner] += 1;
    c.grad_scale = options.grad_factor * clip;
    c.decay = 1 - options.lr * options.weight_decay;
    c.step_size = options.lr / (1 - options.debias * std::pow(options.beta1, c.step));
    c.beta1 = options.beta1;
    c.one_minus_beta1 = 1 - options.beta1;
    c.beta2 = options.beta2;
    c.one_minus_beta2 = 1 - options.beta2;
    c.root_debias2 = 1 / std::sqrt(1 - options.debias * std::pow(options.beta2, c.step));
    c.eps = std::max(options.eps, kSmallestEps);
    c.nesterov = options.nesterov;
    c.cautious = options.cautious;
  }
}

}  // namespace fused_optim
