// Chooses the loop for a launch's mix of formats. Included inside an instruction set's namespace.
#include "sweep.h"
#include "rule.h"

template <class L, Pass kPass>
class Variant {
 public:
  unsigned used = 0;
  Format formats[kOperands] = {};  // as the loop sees them
  bool is_decoded = false;         // an 8-bit momentum, whose segments need not start a block, comes as float32
  decltype(sweep<L, kApply, Unknown>)*loop = nullptr, *general_loop = nullptr;  // only the second can guard
  KnownLoop* rules_loop = nullptr;  // without it, a rule is interpreted

  explicit Variant(const Launch& launch) {
    for (int op = 0; op < kOperands; ++op) {
      if (!(used_by(kPass) & bit(op)) || launch.formats[op] == kAbsent) continue;
      used |= bit(op);
      formats[op] = launch.formats[op];
    }
    if (written_by(kPass) & bit(kParam)) formats[kAverage] = launch.formats[kAverage];
    if constexpr (follows_rule(kPass)) {
      if constexpr (kPass == kRule && L::kWidth > 1) rules_loop = known_loop<L>(*launch.rule, formats, KnownRules{});
    } else if constexpr (kPass == kMomentum) {
      loop = general_loop = sweep<L, kPass, UnknownButInt8<kPass>>;
    } else {
      is_decoded = kPass != kAdamW && is_int8(formats[kState0]);
      if (is_decoded) formats[kState0] = kFloat32;
      loop = general_loop = sweep<L, kPass, Unknown>;
      consider<Known<kFloat32>, Known<kBFloat16>>();
    }
    // Picking formats inside the loop halves its speed. That is nothing beside Newton-Schulz, but AdamW gets
    // a loop for each mix that its group_scalars lead to.
    if constexpr (kPass == kAdamW) {
      if (is_int8(formats[kState0])) loop = general_loop = sweep<L, kPass, UnknownButInt8<kPass>>;
      consider<Leanest>();  // also for one lane, so that even its NaNs are those of the others
      if constexpr (L::kWidth > 1) {
        consider_moments<kFloat32, kFloat32, kAbsent>();
        consider_narrow_weights<kBFloat16, kAbsent, kFloat32, kRemainder>();
        consider_narrow_weights<kFloat16, kAbsent, kFloat32>();
      }
    }
  }

 private:
  bool fits(const Format* known) const {
    for (int op = 0; op < kOperands; ++op) {
      if ((used & bit(op) || op == kMaster) && formats[op] != known[op]) return false;
    }
    return true;
  }

  template <class... Candidates>
  void consider() {
    ((loop = fits(Candidates::kFormats) ? sweep<L, kPass, Candidates> : loop), ...);
  }

  template <Format kOfParam, Format kOfGrad, Format kOfMaster>
  void consider_moments() {
    consider<Known<kOfParam, kOfGrad, kFloat32, kOfMaster>, Known<kOfParam, kOfGrad, kBFloat16, kOfMaster>,
             Known<kOfParam, kOfGrad, int8_format_of(kPass), kOfMaster>>();
  }

  template <Format kOfParam, Format... kOfMaster>
  void consider_narrow_weights() {
    (consider_moments<kOfParam, kOfParam, kOfMaster>(), ...);
    (consider_moments<kOfParam, kFloat32, kOfMaster>(), ...);
  }
};
