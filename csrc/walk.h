// Walks a chunk of a segment, whatever its strides, and feeds it to `sweep` as contiguous memory.
// Included inside an instruction set's namespace.
#include "variant.h"
#include "lines.h"

constexpr int64_t kTile = 256;  // a tile of doubles for each operand stays well inside L1

template <class L, Pass kPass>
class SegmentWalker {
 public:
  SegmentWalker(const Launch& launch, int64_t segment_index, const Variant<L, kPass>& variant)
      : launch_(launch),
        segment_(launch.segments[segment_index]),
        dims_(launch.dims + segment_.first_dim),
        k_(constants_of<typename L::Real>(launch, segment_index)),
        variant_(variant) {}

  void run(int64_t chunk) {
    walk(chunk);
    launch_.chunk_sums[chunk] = totals_.own;
    if (kPass == kSumSquares) launch_.norm_sums[kGradientNorm * launch_.chunk_count + chunk] = totals_.own;
    totals_.store_tracked(launch_, k_, chunk);
    if (totals_.is_guarded) raise_flag(launch_.skips->latest);
    if (totals_.is_guarded || (kPass == kSumSquares && !std::isfinite(totals_.own))) {
      raise_flag(launch_.step_scalars[segment_.param_index].is_nonfinite);
    }
  }

 private:
  void walk(int64_t chunk) {
    // An idle matrix is still multiplied with its batch, so it is packed as zeros.
    if (!k_.active && kPass != kPack) return;
    bool in_runs = k_.active && (segment_.ndim == 1 || dims_[0].size >= kShortRun);
    for (int op = 0; op < kOperands; ++op) in_runs &= !uses(op) || dims_[0].stride[op] == 1;
    if (k_.int8) in_runs &= !variant_.is_decoded && (segment_.ndim == 1 || dims_[0].size % kBlock == 0);

    int64_t position = (chunk - segment_.first_chunk) * kChunk;
    const int64_t end = std::min(position + kChunk, segment_.numel);
    while (position < end) {
      int64_t count = std::min(end - position, in_runs ? left_in_run(position) : kTile);
      if (in_runs && count >= unit_) {
        count -= count % unit_;
        in_place(position, count);
      } else {
        through_tiles(position, count);
      }
      position += count;
    }
  }

  bool uses(int op) const { return variant_.formats[op] != kAbsent; }

  int64_t left_in_run(int64_t position) const { return dims_[0].size - position % dims_[0].size; }

  char* base_of(int op) const { return op == kMatrix ? launch_.matrices : launch_.addresses[segment_.tensor[op]]; }
  uint8_t* scales_of(int op) const { return reinterpret_cast<uint8_t*>(launch_.addresses[segment_.tensor[op] + 1]); }

  char* locate(int op, int64_t position) const {
    int64_t offset = 0;
    for (int64_t d = 0; d < segment_.ndim - 1; ++d) {
      offset += position % dims_[d].size * dims_[d].stride[op];
      position /= dims_[d].size;
    }
    offset += position * dims_[segment_.ndim - 1].stride[op];
    return base_of(op) + segment_.byte_offset[op] + offset * size_of(launch_.formats[op]);
  }

  // The elements after the first `valid` are zeros, which fill up a turn.
  void sweep_over(const Pointers& pointers, int64_t position, int64_t count, int64_t valid) {
    const auto after = [&](int64_t done) {
      Pointers rest{};
      for (int op = 0; op < kOperands; ++op) {
        if (uses(op)) rest.at[op] = pointers.at[op] + done * size_of(variant_.formats[op]);
        if (is_int8(variant_.formats[op])) rest.scales[op] = scales_of(op) + (position + done) / kBlock;
      }
      return rest;
    };
    const auto run_from = [&](auto loop, int64_t done) {
      return loop(variant_.formats, k_, after(done), position + done, count - done, totals_);
    };
    if constexpr (follows_rule(kPass)) {
      const StepScalars& scalars = launch_.step_scalars[segment_.param_index];
      int64_t done = 0;
      if constexpr (L::kWidth > 1) {
        const bool is_usual = !k_.cautious && !k_.tracks_weights && (k_.stochastic || !is_rounded_);
        if (variant_.rules_loop && is_usual && valid == count) done = variant_.rules_loop(scalars, k_, after(0), position, count);
      }
      if (done < count) {
        sweep_rule<L, kPass>(*launch_.rule, scalars, variant_.formats, k_, after(done), position + done, count - done,
                             valid - done, totals_);
      }
    } else if (const int64_t done = run_from(variant_.loop, 0); done < count) {
      run_from(variant_.general_loop, done);
    }
    if (uses(kAverage)) average_weights<L>(variant_.formats, pointers.at, k_.one_minus_ema_decay, count);
  }

  void in_place(int64_t position, int64_t count) {
    Pointers pointers{};
    for (int op = 0; op < kOperands; ++op) {
      if (uses(op)) pointers.at[op] = locate(op, position);
    }
    sweep_over(pointers, position, count, count);
  }

  // Strided data and tails go through the same vector code, so layout never changes a result.
  void through_tiles(int64_t position, int64_t count) {
    alignas(64) char tiles[kOperands][kTile * sizeof(typename L::Real)];
    const int64_t padded = (count + unit_ - 1) / unit_ * unit_;
    Pointers pointers{};
    for (int op = 0; op < kOperands; ++op) {
      if (!uses(op)) continue;
      pointers.at[op] = tiles[op];
      std::memset(tiles[op], 0, padded * size_of(variant_.formats[op]));
      if (k_.active) transfer</*kGather=*/true>(op, tiles[op], position, count);
    }
    if (k_.active) sweep_over(pointers, position, padded, count);
    for (int op = 0; op < kOperands; ++op) {
      const bool is_written =
          uses(op) && (written_by(kPass) | bit(kAverage)) & bit(op) && !(op == kState0 && variant_.is_decoded);
      if (is_written) transfer</*kGather=*/false>(op, tiles[op], position, count);
    }
  }

  template <bool kGather>
  void transfer(int op, char* tile, int64_t position, int64_t count) const {
    const int64_t size = size_of(variant_.formats[op]), stride = dims_[0].stride[op];
    for (int64_t run; count > 0; tile += run * size, position += run, count -= run) {
      run = std::min(count, left_in_run(position));
      char* first = locate(op, position);
      if (op == kState0 && variant_.is_decoded) {
        decode<L, Int8<int8_format_of(kPass)>>(base_of(op), scales_of(op), first - base_of(op), stride, run, tile);
      } else {
        copy_elements<kGather>(tile, first, size, stride, run);
      }
    }
  }

  const Launch& launch_;
  const Segment& segment_;
  const Dim* dims_;
  const Constants<typename L::Real> k_;
  const Variant<L, kPass>& variant_;
  const int64_t unit_ = k_.int8 ? kBlock : 2 * L::kWidth;  // the elements in one turn of the loop
  const bool is_rounded_ = size_of(variant_.formats[kParam]) == 2 && !uses(kMaster);
  Totals totals_;
};

template <class L, Pass kPass>
void run_pass(const Launch& launch, int64_t begin, int64_t end) {
  const Variant<L, kPass> variant(launch);
  for (int64_t chunk = begin; chunk < end; ++chunk) {
    SegmentWalker<L, kPass>(launch, launch.chunk_segments[chunk], variant).run(chunk);
  }
}

template <class L, int kPass = 0>
void run(const Launch& launch, int64_t begin, int64_t end) {
  if (kPass == 0 && launch.lines) return run_lines<L>(launch, begin, end);
  if (launch.pass == kPass) return run_pass<L, Pass(kPass)>(launch, begin, end);
  if constexpr (kPass + 1 < kPasses) run<L, kPass + 1>(launch, begin, end);
}
