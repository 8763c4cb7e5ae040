// The arithmetic of each pass. eager/passes.py is its specification.
// Included inside an instruction set's namespace, after codecs.h.

constexpr unsigned bit(int operand) { return 1u << operand; }
constexpr unsigned kWeights = bit(kParam) | bit(kMaster), kMoments = bit(kFirst) | bit(kSecond) | bit(kPeak);

constexpr unsigned written_by(Pass pass) {
  switch (pass) {
    case kAdamW: return kWeights | kMoments;
    case kMomentum:
    case kAverage: return bit(kFirst);
    case kPack: return bit(kMatrix);
    case kApply: return kWeights;
    default: return 0;
  }
}

constexpr unsigned used_by(Pass pass) {
  if (pass == kApply) return kWeights | bit(kMatrix);
  return written_by(pass) | bit(kGrad) | (pass == kPack ? bit(kFirst) : 0);
}

// What stays the same along a row.
template <class Real>
struct Constants {
  Real grad_scale, decay, step_size, beta1, one_minus_beta1, beta2, one_minus_beta2;
  Real root_debias2, eps, matrix_scale;
  bool active, nesterov, amsgrad, cautious, stochastic, coded;
  uint32_t noise_key;
};

template <class Real>
Constants<Real> constants_of(const Launch& launch, int64_t row_index) {
  Constants<Real> k{};
  const Row& row = launch.rows[row_index];
  if (launch.pass == kSumSquares) {
    k.active = launch.addresses[row.tensor[kGrad]] != nullptr;
    return k;
  }
  const Coefficients& c = launch.coefficients[row.owner];
  k.active = c.active != 0;
  k.nesterov = c.nesterov != 0;
  k.amsgrad = launch.formats[kPeak] != kAbsent;
  k.cautious = c.cautious != 0;
  k.stochastic = launch.stochastic;
  k.coded = launch.formats[kFirst] == kCoded;
  k.grad_scale = c.grad_scale;
  k.decay = c.decay;
  k.step_size = c.step_size * row.gain / launch.matrix_scale;
  k.beta1 = c.beta1;
  k.one_minus_beta1 = c.one_minus_beta1;
  k.beta2 = c.beta2;
  k.one_minus_beta2 = c.one_minus_beta2;
  k.root_debias2 = c.root_debias2;
  k.eps = c.eps;
  k.noise_key = mix(mix(uint32_t(row.noise_id)) + uint32_t(int64_t(c.step)));
  if (launch.pass == kPack) {
    const double norm = std::sqrt(launch.row_sums[row_index]);
    k.matrix_scale = launch.matrix_scale / (norm < c.eps ? c.eps : norm);
  }
  return k;
}

template <class L, class Io>
inline void descend(Io io, const Constants<typename L::Real>& k, typename L::Vec weight, typename L::Vec update,
                    typename L::Bits noise) {
  typename L::Vec decayed = weight * k.decay;
  if (k.cautious) decayed = weight * update < 0 ? weight : decayed;
  io.store_weight(decayed - update * k.step_size, k.stochastic, (noise & 0xffffu) ^ noise >> 16);
}

// One vector of elements, whose operands `io` loads and stores. `counter` keys their rounding noise.
template <class L, Pass kPass, class Io>
inline void run_lanes(Io io, const Constants<typename L::Real>& k, typename L::Bits counter,
                      typename L::Sums& sums) {
  using Vec = typename L::Vec;
  const typename L::Bits noise = scramble(counter);
  if constexpr (kPass == kSumSquares) {
    L::add_squares(sums, io.load(kGrad));
  } else if constexpr (kPass == kAdamW) {
    const Vec g = io.load(kGrad) * k.grad_scale;
    const Vec m = io.load(kFirst) * k.beta1 + g * k.one_minus_beta1;
    Vec v = io.load(kSecond) * k.beta2 + g * k.one_minus_beta2 * g;
    const Vec p = io.load_weight();
    io.store_nudged(kFirst, m, noise & 0xffffu);
    io.store_nudged(kSecond, v, noise >> 16);
    if (k.amsgrad) {
      v = larger(io.load(kPeak), v);
      io.store_nudged(kPeak, v, noise >> 16);
    }
    descend<L>(io, k, p, m / (L::sqrt(v) * k.root_debias2 + k.eps), noise);
  } else if constexpr (kPass == kApply) {
    descend<L>(io, k, io.load_weight(), io.load(kMatrix), noise);
  } else {
    const Vec g = io.load(kGrad) * k.grad_scale;
    if (kPass == kAverage || (kPass == kMomentum && !k.coded)) {
      io.store_nudged(kFirst, io.load(kFirst) * k.beta1 + g * k.one_minus_beta1, noise & 0xffffu);
    }
    // Both passes read the momentum as stored, so that the norm is that of the packed matrix.
    Vec u = io.load(kFirst);
    if (k.nesterov) u = u * k.beta1 + g * k.one_minus_beta1;
    if constexpr (kPass == kMomentum) L::add_squares(sums, u);
    if constexpr (kPass == kPack) io.store(kMatrix, u * k.matrix_scale);
  }
}
