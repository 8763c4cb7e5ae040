// The arithmetic of each pass. eager/passes.py is its specification.
// Included inside an instruction set's namespace, after access.h.

constexpr unsigned bit(int operand) { return 1u << operand; }
constexpr unsigned kWeights = bit(kParam) | bit(kMaster), kMoments = bit(kState0) | bit(kState1) | bit(kState2);

constexpr unsigned written_by(Pass pass) {
  switch (pass) {
    case kAdamW:
    case kRule: return kWeights | kMoments;
    case kDirection: return kMoments | bit(kMatrix);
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

  // A loop that is given `as_usual` is compiled without these choices, and so keeps its values in registers.
  bool is_usual() const { return stochastic && !amsgrad && !cautious; }
  Constants as_usual(bool is_tracked) const {
    Constants usual = *this;
    usual.stochastic = true, usual.amsgrad = usual.cautious = false, usual.tracks_weights = is_tracked;
    return usual;
  }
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
  if (k.guards && !launch.lines && (launch.pass == kPack || launch.pass == kApply)) {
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
ALWAYS_INLINE void descend(const Io& io, const Constants<typename L::Real>& k, typename L::Vec update,
                           typename L::Vec salt, Guard<L, kCanGuard> guard, Squares<L>& squares) {
  const typename L::Vec weight = io.load_weight();
  typename L::Vec decayed = weight * k.decay;
  if (rarely(k.cautious)) decayed = weight * update < 0 ? weight : decayed;
  const typename L::Vec moved = guard.choose(decayed - update * k.step_size, weight);
  const typename L::Vec stored = io.store_weight(moved, k.stochastic, salt);
  if (rarely(k.tracks_weights)) {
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

// What a pass that updates moments has worked out for one vector, before it stores anything.
template <class L>
struct Pending {
  typename L::Vec grad, moments[3], root;
  typename L::Vec guarded_size;  // only in a loop that can guard
  typename L::Bits noise;

  typename L::Vec moment(int op) const { return moments[op - kState0]; }
};

// The first half of such a pass. It returns the size that the guard judges.
template <class L, Pass kPass, bool kCanGuard, class Io>
inline typename L::Vec begin_lanes(const Io& io, const Constants<typename L::Real>& k, Squares<L>& squares,
                                   Pending<L>& pending) {
  using Vec = typename L::Vec;
  const Vec grad = io.load(kGrad) * k.grad_scale;
  const Vec size = kPass == kAdamW ? io.load(kState1) * k.beta2 + grad * k.one_minus_beta2 * grad : absolute(grad);
  const auto guard = Guard<L, kCanGuard>::of(size, k, squares);
  if (kCanGuard) pending.guarded_size = guard.size;
  pending.grad = grad;
  pending.moments[0] = guard.choose(averaged<L>(io, k, grad), io.load(kState0));
  if constexpr (kPass == kAdamW) {
    Vec second = pending.moments[1] = guard.choose(size, io.load(kState1));
    if (rarely(k.amsgrad)) second = pending.moments[2] = larger(io.load(kState2), second);
    pending.root = L::sqrt(second);
  }
  return size;
}

// The second half, or the whole of a pass that updates no moment.
template <class L, Pass kPass, bool kCanGuard, class Io>
ALWAYS_INLINE void finish_lanes(const Io& io, const Constants<typename L::Real>& k, Squares<L>& squares,
                                const Pending<L>& pending) {
  using Real = typename L::Real;
  using Vec = typename L::Vec;
  using Guarded = Guard<L, kCanGuard>;
  if constexpr (kPass == kSumSquares) {
    L::add_squares(squares.own, io.load(kGrad));
  } else if constexpr (kPass == kAdamW) {
    const Vec update = pending.moment(kState0) / (pending.root * k.root_debias2 + k.eps);
    io.store_moment(kState0, pending.moment(kState0));
    io.store_moment(kState1, pending.moment(kState1));
    if (rarely(k.amsgrad)) io.store_moment(kState2, pending.moment(kState2));
    descend<L>(io, k, update, pending.grad, Guarded{pending.guarded_size}, squares);
  } else if constexpr (kPass == kApply) {
    const Vec update = io.load(kMatrix);
    descend<L>(io, k, update, update, Guarded{Vec{} + (k.keeps_matrix ? kGuardLimit<Real> : 0)}, squares);
  } else if constexpr (kPass == kPack) {
    const Vec u = k.nesterov ? averaged<L>(io, k, io.load(kGrad) * k.grad_scale) : io.load(kState0);
    io.store(kMatrix, u * k.matrix_scale);
  } else if constexpr (kPass == kMomentumAndNorm) {
    // Like PACK, it takes the momentum as stored, so that the norm is that of the packed matrix.
    const Vec stored = k.int8 ? io.load(kState0) : io.store_moment(kState0, pending.moment(kState0));
    const Vec u = k.nesterov ? stored * k.beta1 + pending.grad * k.one_minus_beta1 : stored;
    L::add_squares(squares.own, Guarded{pending.guarded_size}.choose(u, Vec{} + Real(NAN)));
  } else {
    static_assert(kPass == kMomentum, "a new pass needs a branch here");  // its 8 bits are stored by the block
  }
}
