// The arithmetic of each pass. eager/passes.py is its specification.
// Included inside an instruction set's namespace, after access.h.

constexpr unsigned bit(int operand) { return 1u << operand; }
constexpr unsigned kWeights = bit(kParam) | bit(kMaster), kMoments = bit(kState0) | bit(kState1) | bit(kState2);

constexpr unsigned written_by(Pass pass) {
  switch (pass) {
    case kAdamW: return kWeights | kMoments;
    case kMomentumAndNorm:
    case kMomentum: return bit(kState0);
    case kPack: return bit(kMatrix);
    case kApply: return kWeights;
    default: return 0;
  }
}

constexpr unsigned used_by(Pass pass) {
  if (pass == kApply) return kWeights | bit(kMatrix);
  return written_by(pass) | bit(kGrad) | (pass == kPack ? bit(kState0) : 0);
}

// What stays the same along a segment.
template <class Real>
struct Constants {
  Real grad_scale, decay, step_size, beta1, one_minus_beta1, beta2, one_minus_beta2;
  Real root_debias2, eps, matrix_scale, one_minus_ema_decay;
  // In one word, so that a loop keeps them all in one register.
  bool active : 1, nesterov : 1, amsgrad : 1, cautious : 1, stochastic : 1, int8 : 1;
  bool tracks_weights : 1, tracks_gradient : 1, guards : 1, keeps_matrix : 1;
  uint32_t noise_key;
};

template <class Real>
Constants<Real> constants_of(const Launch& launch, int64_t segment_index) {
  Constants<Real> k{};
  const Segment& segment = launch.segments[segment_index];
  if (launch.pass == kSumSquares) {
    k.active = launch.addresses[segment.tensor[kGrad]] != nullptr;
    return k;
  }
  const StepScalars& c = launch.step_scalars[segment.param_index];
  k.active = c.active != 0;
  k.nesterov = c.nesterov != 0;
  k.amsgrad = launch.formats[kState2] != kAbsent;
  k.cautious = c.cautious != 0;
  k.stochastic = launch.stochastic;
  k.guards = launch.skips != nullptr;
  if (k.guards && !launch.lines && used_by(launch.pass) & bit(kMatrix)) {
    k.keeps_matrix = !std::isfinite(launch.segment_sums[segment_index]);
    if (launch.pass == kPack && k.keeps_matrix) k.active = false;
  }
  k.int8 = is_int8(launch.formats[kState0]);
  k.tracks_weights = launch.tracking != kTracksNothing && written_by(launch.pass) & bit(kParam);
  k.tracks_gradient = launch.tracking == kTracksEverything && written_by(launch.pass) & bit(kState0);
  k.one_minus_ema_decay = c.one_minus_ema_decay;
  k.grad_scale = c.grad_scale;
  k.decay = c.decay;
  k.step_size = c.step_size * segment.gain / launch.matrix_scale;
  k.beta1 = c.beta1;
  k.one_minus_beta1 = c.one_minus_beta1;
  k.beta2 = c.beta2;
  k.one_minus_beta2 = c.one_minus_beta2;
  k.root_debias2 = c.root_debias2;
  k.eps = c.eps;
  k.noise_key = mix(mix(uint32_t(segment.noise_id)) + uint32_t(int64_t(c.clock)));
  if (launch.pass == kPack) {
    const double norm = std::sqrt(launch.segment_sums[segment_index]);
    k.matrix_scale = launch.matrix_scale / (norm < c.eps ? c.eps : norm);
  }
  return k;
}

// A chunk's sums of squares: the pass's own, if it has one, and those that are tracked.
struct Totals {
  double own = 0, norms[kNorms] = {};
  bool is_guarded = false;  // whether the guard has left any element as it was

  template <class Real>
  void store_tracked(const Launch& launch, const Constants<Real>& k, int64_t chunk) const {
    for (int norm = 0; norm < kNorms; ++norm) {
      const bool is_tracked = norm == kGradientNorm ? k.tracks_gradient : k.tracks_weights;
      if (is_tracked) launch.norm_sums[norm * launch.chunk_count + chunk] = norms[norm];
    }
  }
};

// The same, while they are in vectors. Widening the update and the weight would add a third to a 16-bit step,
// so their squares are summed as they are, in runs too short for rounding to build up.
template <class L>
struct Squares {
  static constexpr int64_t kRun = 32 * L::kWidth;  // elements
  typename L::Sums own{}, gradient{};
  typename L::Vec update{}, weight{}, updates{}, weights{};  // of this run, and of those before it
  bool is_guarded = false;

  void end_run() { updates += update, weights += weight, update = weight = typename L::Vec{}; }

  void add_to(Totals& totals, const Constants<typename L::Real>& k) const {
    totals.own += total_of<double>(own);
    totals.is_guarded |= is_guarded;
    if (k.tracks_gradient) totals.norms[kGradientNorm] += total_of<double>(gradient);
    if (!k.tracks_weights) return;
    totals.norms[kUpdateNorm] += total_of<typename L::Real>(updates + update);
    totals.norms[kWeightNorm] += total_of<typename L::Real>(weights + weight);
  }

  template <class Part, class Vector>
  static double total_of(Vector sums) {
    Part parts[sizeof sums / sizeof(Part)];
    std::memcpy(parts, &sums, sizeof sums);
    double total = 0;
    for (double part : parts) total += part;
    return total;
  }
};

template <class Vec>
inline Vec absolute(Vec value) {
  return larger(-value, value);
}

// Which lanes to update: those whose `size` is below the limit. A loop that cannot guard updates them all.
template <class L, bool kCanGuard>
struct Guard {
  using Real = typename L::Real;
  using Vec = typename L::Vec;
  Vec size{};

  static Guard of(Vec size, const Constants<Real>& k, Squares<L>& squares) {
    if (!kCanGuard || !k.guards) return {};
    squares.is_guarded |= !L::all_below(size, kGuardLimit<Real>);
    return {size};
  }

  Vec choose(Vec updated, Vec kept) const { return !kCanGuard ? updated : size < kGuardLimit<Real> ? updated : kept; }
};

template <class L, class Io, bool kCanGuard>
inline void descend(const Io& io, const Constants<typename L::Real>& k, typename L::Vec update, typename L::Vec salt,
                    Guard<L, kCanGuard> guard, Squares<L>& squares) {
  const typename L::Vec weight = io.load_weight();
  typename L::Vec decayed = weight * k.decay;
  if (k.cautious) decayed = weight * update < 0 ? weight : decayed;
  const typename L::Vec moved = guard.choose(decayed - update * k.step_size, weight);
  const typename L::Vec stored = io.store_weight(moved, k.stochastic, salt);
  if (k.tracks_weights) {
    squares.update = L::plus_square(squares.update, stored - weight);
    squares.weight = L::plus_square(squares.weight, stored);
  }
}

template <class L, class Io>
inline typename L::Vec averaged(const Io& io, const Constants<typename L::Real>& k, typename L::Vec grad) {
  return io.load(kState0) * k.beta1 + grad * k.one_minus_beta1;
}

// Of the weights as they are stored. It follows the loop that wrote them, while they are in the cache.
template <class L>
inline void average_weights(const Format* format, char* const* at, typename L::Real rest, int64_t count) {
  for (int64_t i = 0; i < count; i += L::kWidth) {
    const Consecutive<L> io{format, at, i, {}};
    const typename L::Vec average = io.load(kAverage);
    io.store(kAverage, average + (io.load_weight() - average) * rest);
  }
}

// A few vectors, each of whose operands one of `ios` loads and stores. They take each phase together, so that
// their roots and quotients are under way at once. `moments_done` runs meanwhile.
//
// Choosing for each lane would slow the loops that are bound by arithmetic. So without `kCanGuard` it only looks,
// and returns false, with nothing stored, if the guard may be needed.
template <class L, Pass kPass, bool kCanGuard, class Io, int kCount, class Action>
inline bool run_lanes(const Io (&ios)[kCount], const Constants<typename L::Real>& k, Squares<L>& squares,
                      Action moments_done) {
  using Real = typename L::Real;
  using Vec = typename L::Vec;
  using Guarded = Guard<L, kCanGuard>;
  const auto each = [&](auto phase) {
#pragma GCC unroll 8
    for (int n = 0; n < kCount; ++n) phase(ios[n], n);
  };
  Vec g[kCount], v[kCount];
  if constexpr (written_by(kPass) & bit(kState0)) {
    Vec total;
    each([&](const Io& io, int n) {
      g[n] = io.load(kGrad) * k.grad_scale;
      v[n] = kPass == kAdamW ? io.load(kState1) * k.beta2 + g[n] * k.one_minus_beta2 * g[n] : absolute(g[n]);
      total = n ? total + v[n] : v[n];
    });
    if (!kCanGuard && k.guards && __builtin_expect(!L::all_below(total, kGuardLimit<Real>), false)) return false;
    if (__builtin_expect(k.tracks_gradient, false)) {
      each([&](const Io& io, int) { L::add_squares(squares.gradient, io.load(kGrad)); });
    }
  }
  if constexpr (kPass == kSumSquares) {
    each([&](const Io& io, int) { L::add_squares(squares.own, io.load(kGrad)); });
  } else if constexpr (kPass == kAdamW) {
    Vec m[kCount];
    Guarded guards[kCount];
    each([&](const Io& io, int n) {
      const Guarded& guard = guards[n] = Guarded::of(v[n], k, squares);
      m[n] = guard.choose(averaged<L>(io, k, g[n]), io.load(kState0));
      v[n] = guard.choose(v[n], io.load(kState1));
      io.store_moment(kState0, m[n]);
      io.store_moment(kState1, v[n]);
    });
    if (k.amsgrad) each([&](const Io& io, int n) { io.store_moment(kState2, v[n] = larger(io.load(kState2), v[n])); });
    each([&](const Io&, int n) { v[n] = L::sqrt(v[n]); });
    each([&](const Io&, int n) { m[n] /= v[n] * k.root_debias2 + k.eps; });
    moments_done();
    each([&](const Io& io, int n) { descend<L>(io, k, m[n], g[n], guards[n], squares); });
  } else if constexpr (kPass == kApply) {
    if (!kCanGuard && k.keeps_matrix) return false;
    each([&](const Io& io, int) {
      const Vec update = io.load(kMatrix);
      descend<L>(io, k, update, update, Guarded{Vec{} + (k.keeps_matrix ? kGuardLimit<Real> : 0)}, squares);
    });
  } else if constexpr (kPass == kPack) {
    each([&](const Io& io, int) {
      const Vec u = k.nesterov ? averaged<L>(io, k, io.load(kGrad) * k.grad_scale) : io.load(kState0);
      io.store(kMatrix, u * k.matrix_scale);
    });
  } else {
    static_assert(kPass == kMomentum || kPass == kMomentumAndNorm, "a new pass needs a branch here");
    each([&](const Io& io, int n) {
      const Guarded guard = Guarded::of(v[n], k, squares);
      if (kPass == kMomentum || !k.int8) {
        io.store_moment(kState0, guard.choose(averaged<L>(io, k, g[n]), io.load(kState0)));
      }
      if constexpr (kPass == kMomentumAndNorm) {
        // Like PACK, it reads the momentum as stored, so that the norm is that of the packed matrix.
        const Vec u = k.nesterov ? averaged<L>(io, k, g[n]) : io.load(kState0);
        L::add_squares(squares.own, guard.choose(u, Vec{} + Real(NAN)));
      }
    });
    if constexpr (kPass == kMomentum) moments_done();
  }
  return true;
}
