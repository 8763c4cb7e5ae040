// The passes over rows and columns. line_table.py describes them, and eager/lines.py is their specification.
// Included inside an instruction set's namespace, after passes.h.

constexpr int64_t kSums = 16;  // independent accumulators, and a multiple of every kWidth

inline unsigned used_by(const Lines& lines, const Format* formats) {
  const LinePass pass = lines.pass;
  const unsigned direction = lines.updates_moments         ? bit(kGrad) | kMoments
                             : formats[kMatrix] != kAbsent ? bit(kMatrix)
                             : formats[kState2] != kAbsent ? bit(kState0) | bit(kState2)
                             : formats[kState1] != kAbsent ? bit(kState0) | bit(kState1)
                                                           : bit(kState0) | bit(kGrad);
  return direction | (pass >= kSumProducts ? kWeights : 0) | (pass == kApplyLines ? bit(kAverage) : 0);
}

template <class Real>
inline double dot(const Real* first, const Real* second, int64_t count) {
  double sums[kSums] = {}, total = 0;
  for (int64_t i = 0; i < count; i += kSums) {
#pragma GCC unroll 1
    for (int64_t n = 0; n < kSums; ++n) sums[n] += double(first[i + n]) * double(second[i + n]);
  }
  for (double sum : sums) total += sum;
  return total;
}

// One tile, a line at a time.
template <class L>
class TileWalker {
  using Real = typename L::Real;
  using Vec = typename L::Vec;

 public:
  TileWalker(const Launch& launch, int64_t chunk)
      : launch_(launch),
        lines_(*launch.lines),
        segment_(launch.segments[launch.chunk_segments[chunk]]),
        place_(lines_.places[launch.chunk_segments[chunk]]),
        inner_(launch.dims[segment_.first_dim]),
        outer_(launch.dims[segment_.first_dim + 1]),
        k_(constants_of<Real>(launch, launch.chunk_segments[chunk])),
        tile_(chunk - segment_.first_chunk) {}

  void run() {
    k_.tracks_weights &= lines_.pass == kApplyLines;
    k_.tracks_gradient = lines_.updates_moments && launch_.tracking == kTracksEverything;
    if (k_.active) walk();
    totals_.store_tracked(launch_, k_, segment_.first_chunk + tile_);
    if (totals_.is_guarded) raise_flag(launch_.skips->latest);
    if (totals_.is_guarded && lines_.updates_moments) raise_flag(is_nonfinite());
  }

 private:
  void walk() {
    const unsigned used = used_by(lines_, launch_.formats);
    bool is_float32 = true;
    for (int op = 0; op < kOperands; ++op) {
      formats_[op] = !(used & bit(op)) ? kAbsent : is_int8(launch_.formats[op]) ? kFloat32 : launch_.formats[op];
      is_float32 &= formats_[op] == kAbsent || (formats_[op] == kFloat32 && op != kMaster);
    }
    if (lines_.pass == kApplyLines) {
      k_.decay = lines_.numbers[2 * place_.matrix];
      k_.step_size = lines_.numbers[2 * place_.matrix + 1];
    }
    const Real* inner_factors = static_cast<const Real*>(lines_.inner_factors);
    for (int64_t j = 0; j < padded_; ++j) factors_[j] = j < count_ ? inner_factors[inner_index(j)] : 0;
    if (!lines_.updates_moments && is_nonfinite() != 0) std::fill_n(factors_, count_, Real(NAN));
    std::fill_n(across_, padded_, 0.0);

    double products[3] = {};
    for (int64_t i = block_ * kTileOuter; i < std::min(outer_.size, (block_ + 1) * kTileOuter); ++i) {
      const int64_t index = place_.outer_start + i * place_.outer_step;
      const Real factor = static_cast<const Real*>(lines_.outer_factors)[index];
      gather(i);
      if (lines_.updates_moments) {
        is_float32 ? update_moments<true>(i) : update_moments<false>(i);
        scatter(i, kMoments);
      }
      is_float32 ? run_line<true>(i, factor) : run_line<false>(i, factor);
      std::fill(update_ + count_, update_ + padded_, 0);
      if (lines_.pass == kSumAlong) {
        layer(place_.along_layer + strip_)[index] = dot(update_, update_, padded_);
      } else if (lines_.pass == kSumAcross) {
        for (int64_t j = 0; j < padded_; ++j) across_[j] += double(update_[j]) * double(update_[j]);
      } else if (lines_.pass == kSumProducts) {
        products[0] += dot(weight_, weight_, padded_);
        products[1] += dot(weight_, update_, padded_);
        products[2] += dot(update_, update_, padded_);
      } else {
        scatter(i, kWeights | bit(kAverage));
      }
    }
    if (lines_.pass == kSumAcross) {
      for (int64_t j = 0; j < count_; ++j) layer(place_.across_layer + block_)[inner_index(j)] = across_[j];
    } else if (lines_.pass == kSumProducts) {
      std::copy_n(products, 3, layer(place_.products_layer + tile_) + 3 * place_.matrix);
    }
  }

  double& is_nonfinite() const { return launch_.step_scalars[segment_.param_index].is_nonfinite; }
  double* layer(int64_t number) const { return lines_.numbers + number * lines_.layer_size; }
  int64_t inner_index(int64_t j) const { return place_.inner_start + (start_ + j) * place_.inner_step; }
  char* base_of(int op) const { return op == kMatrix ? launch_.matrices : launch_.addresses[segment_.tensor[op]]; }

  char* locate(int op, int64_t i) const {
    const int64_t offset = i * outer_.stride[op] + start_ * inner_.stride[op];
    return base_of(op) + segment_.byte_offset[op] + offset * size_of(launch_.formats[op]);
  }

  // Whatever is not whole vectors in place goes through a buffer, and so through the same vector code.
  void gather(int64_t i) {
    for (int op = 0; op < kOperands; ++op) {
      if (formats_[op] == kAbsent) continue;
      const Format stored = launch_.formats[op];
      char* const first = at_[op] = locate(op, i);
      if (!is_int8(stored) && inner_.stride[op] == 1 && count_ == padded_) continue;
      const int64_t size = size_of(formats_[op]), stride = inner_.stride[op];
      at_[op] = buffers_[op];
      std::memset(at_[op] + count_ * size, 0, (padded_ - count_) * size);
      if (is_int8(stored)) {
        const auto decoder = stored == kInt8Momentum    ? decode<L, Int8<kInt8Momentum>>
                             : stored == kInt8AdamFirst ? decode<L, Int8<kInt8AdamFirst>>
                                                        : decode<L, Int8<kInt8AdamSecond>>;
        const auto scales = reinterpret_cast<const uint8_t*>(launch_.addresses[segment_.tensor[op] + 1]);
        decoder(base_of(op), scales, first - base_of(op), stride, count_, at_[op]);
      } else {
        copy_elements</*kGather=*/true>(at_[op], first, size, stride, count_);
      }
    }
  }

  void scatter(int64_t i, unsigned written) const {
    for (int op = 0; op < kOperands; ++op) {
      if (!(written & bit(op)) || formats_[op] == kAbsent || at_[op] != buffers_[op]) continue;
      copy_elements</*kGather=*/false>(at_[op], locate(op, i), size_of(formats_[op]), inner_.stride[op], count_);
    }
  }

  // The counter of the noise at the start of line i.
  typename L::Bits first_counter(int64_t i) const {
    return (lane_numbers<L>() + uint32_t(i * inner_.size + start_)) * kGolden + k_.noise_key;
  }

  // As the elementwise passes do. `run_line` then finds the line in the cache.
  template <bool kIsFloat32>
  __attribute__((flatten)) void update_moments(int64_t i) {
    const Constants<Real> k = k_;
    const bool is_adam = formats_[kState1] != kAbsent;
    Format format[kOperands];
    char* at[kOperands];
    for (int op = 0; op < kOperands; ++op) format[op] = kIsFloat32 ? kFloat32 : formats_[op], at[op] = at_[op];
    Squares<L> squares;
    auto counter = first_counter(i);
    for (int64_t j = 0, end = padded_; j < end; j += L::kWidth, counter += uint32_t(L::kWidth) * kGolden) {
      const Consecutive<L> io{format, at, j, scramble(counter)};
      if (k.tracks_gradient) L::add_squares(squares.gradient, io.load(kGrad));
      const Vec grad = io.load(kGrad) * k.grad_scale;
      const Vec size = is_adam ? io.load(kState1) * k.beta2 + grad * k.one_minus_beta2 * grad : absolute(grad);
      const auto guard = Guard<L, true>::of(size, k, squares);
      io.store_moment(kState0, guard.choose(averaged<L>(io, k, grad), io.load(kState0)));
      if (!is_adam) continue;
      const Vec second = guard.choose(size, io.load(kState1));
      io.store_moment(kState1, second);
      if (k.amsgrad) io.store_moment(kState2, larger(io.load(kState2), second));
    }
    if (k.tracks_gradient || squares.is_guarded) squares.add_to(totals_, k);
  }

  template <bool kIsFloat32>
  __attribute__((flatten)) void run_line(int64_t i, Real factor) {
    const Constants<Real> k = k_;
    const LinePass pass = lines_.pass;
    const bool is_slot = formats_[kMatrix] != kAbsent, is_momentum = !is_slot && launch_.formats[kState1] == kAbsent;
    const Real unscale = 1 / launch_.matrix_scale;
    Format format[kOperands];
    char* at[kOperands];
    for (int op = 0; op < kOperands; ++op) {
      format[op] = !kIsFloat32 ? formats_[op] : op == kMaster ? kAbsent : kFloat32;
      at[op] = at_[op];
    }
    Squares<L> squares;
    auto counter = first_counter(i);
    for (int64_t j = 0, end = padded_; j < end; j += L::kWidth, counter += uint32_t(L::kWidth) * kGolden) {
      const Consecutive<L> io{format, at, j, scramble(counter)};
      if (k.tracks_weights && j % squares.kRun == 0) squares.end_run();
      Vec update;
      if (is_slot) {
        update = io.load(kMatrix) * unscale;
      } else if (is_momentum) {
        update = k.nesterov ? averaged<L>(io, k, io.load(kGrad) * k.grad_scale) : io.load(kState0);
      } else {
        update = io.load(kState0) / (L::sqrt(k.amsgrad ? io.load(kState2) : io.load(kState1)) * k.root_debias2 + k.eps);
      }
      update = update * factor * read<Vec>(factors_ + j);
      if (pass == kApplyLines) {
        descend<L>(io, k, update, update, Guard<L, true>::of(absolute(update * k.step_size), k, squares), squares);
      } else {
        write(update_ + j, update);
        if (pass == kSumProducts) write(weight_ + j, io.load_weight());
      }
    }
    if (k.tracks_weights || squares.is_guarded) squares.add_to(totals_, k);
    if (formats_[kAverage] != kAbsent) average_weights<L>(format, at, k.one_minus_ema_decay, padded_);
  }

  const Launch& launch_;
  const Lines& lines_;
  const Segment& segment_;
  const Place& place_;
  const Dim &inner_, &outer_;
  Constants<Real> k_;
  const int64_t tile_, strips_ = (inner_.size + kTileInner - 1) / kTileInner;
  const int64_t block_ = tile_ / strips_, strip_ = tile_ % strips_, start_ = strip_ * kTileInner;
  const int64_t count_ = std::min(kTileInner, inner_.size - start_), padded_ = (count_ + kSums - 1) / kSums * kSums;
  Totals totals_;
  Format formats_[kOperands];  // as the loop sees them
  char* at_[kOperands] = {};
  alignas(64) char buffers_[kOperands][kTileInner * sizeof(Real)];
  alignas(64) Real factors_[kTileInner], update_[kTileInner], weight_[kTileInner];
  alignas(64) double across_[kTileInner];
};

template <class L>
void run_lines(const Launch& launch, int64_t begin, int64_t end) {
  for (int64_t chunk = begin; chunk < end; ++chunk) TileWalker<L>(launch, chunk).run();
}
