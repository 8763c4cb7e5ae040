// Walks a chunk of a row, whatever its strides, and feeds it to `sweep` as contiguous memory.
// Included inside an instruction set's namespace.
#include "sweep.h"

constexpr int64_t kTile = 256;     // a tile of doubles for each operand stays well inside L1
constexpr int64_t kShortRun = 64;  // below this, finding each run costs more than gathering it

// A launch's operands, as one pass sees them.
struct Usage {
  unsigned used = 0, coded = 0;
  Format formats[kOperands] = {};  // float32 for those that are coded

  Usage(const Launch& launch, Pass pass) {
    for (int op = 0; op < kOperands; ++op) {
      if (!(used_by(pass) & bit(op)) || launch.formats[op] == kAbsent) continue;
      used |= bit(op);
      coded |= launch.formats[op] == kCoded ? bit(op) : 0;
      formats[op] = launch.formats[op] == kCoded ? kFloat32 : launch.formats[op];
    }
  }

  bool fits(const Format* known) const {
    for (int op = 0; op < kOperands; ++op) {
      if (used & bit(op) && formats[op] != known[op]) return false;
    }
    return known[kMaster] == formats[kMaster];
  }
};

template <class L, Pass kPass>
class RowWalker {
 public:
  using Sweep = decltype(sweep<L, kPass, Unknown>);

  RowWalker(const Launch& launch, int64_t row_index, const Usage& usage, Sweep* sweep)
      : launch_(launch),
        row_(launch.rows[row_index]),
        dims_(launch.dims + row_.first_dim),
        k_(constants_of<typename L::Real>(launch, row_index)),
        usage_(usage),
        sweep_(sweep) {}

  double run(int64_t chunk) {
    // An idle matrix is still multiplied with its batch, so it is packed as zeros.
    if (!k_.active && kPass != kPack) return 0;
    const int64_t start = (chunk - row_.first_chunk) * kChunk, end = std::min(start + kChunk, row_.numel);
    if (!usage_.coded || !k_.active) return walk(start, end);

    double sum = 0;
    for (decoded_from_ = start; decoded_from_ < end; decoded_from_ += kDecoded) {
      const int64_t count = std::min(kDecoded, end - decoded_from_);
      for_each_moment([&](int op, auto code) { decode_moment<decltype(code)>(op, count); });
      sum += walk(decoded_from_, decoded_from_ + count);
      if constexpr (kPass == kAdamW || kPass == kAverage) encode_moments(count);
    }
    return sum;
  }

 private:
  template <class Action>
  void for_each_moment(Action action) {
    action(kFirst, std::conditional_t<kPass == kAdamW, AdamFirst, Momentum>{});
    if constexpr (kPass == kAdamW) {
      action(kSecond, AdamSecond{});
      if (k_.amsgrad) action(kPeak, AdamSecond{});
    }
  }

  template <class C>
  void decode_moment(int op, int64_t count) {
    for (int64_t done = 0, run; done < count; done += run) {
      run = std::min(count - done, left_in_run(decoded_from_ + done));
      decode<L, C>(base_of(op), scales_of(op), row_.byte_offset[op] + offset_of(op, decoded_from_ + done),
                   dims_[0].stride[op], run, decoded_[op - kFirst] + done);
    }
  }

  void encode_moments(int64_t count) {
    alignas(64) uint32_t noise[kDecoded];
    draw_noise<L>(k_.noise_key, decoded_from_, (count + kBlock - 1) / kBlock * kBlock, noise);
    for_each_moment([&](int op, auto code) {
      // Memory would stand idle now. So one moment fetches the next gradients, and the other the weights.
      const int early = op == kFirst ? kGrad : kParam;
      const char* next = in_tensor(early, decoded_from_ + count - 1);
      const int64_t size = size_of(usage_.formats[early]);
      const auto prefetch = [=](int64_t element) {
        __builtin_prefetch(next + element * size);
        __builtin_prefetch(next + (element + kBlock / 2) * size);
      };
      encode<L, decltype(code)>(decoded_[op - kFirst], noise, count, base_of(op) + decoded_from_,
                                scales_of(op) + decoded_from_ / kBlock, prefetch);
    });
  }

  double walk(int64_t position, int64_t end) {
    bool in_runs = k_.active && (row_.ndim == 1 || dims_[0].size >= kShortRun);
    for (int op = 0; op < kOperands; ++op) in_runs &= !(usage_.used & bit(op)) || stride_of(op) == 1;

    double sum = 0;
    while (position < end) {
      int64_t count = std::min(end - position, in_runs ? left_in_run(position) : kTile);
      if (in_runs && count >= kStride<L>) {
        count -= count % kStride<L>;
        sum += in_place(position, count);
      } else {
        sum += through_tiles(position, count);
      }
      position += count;
    }
    return sum;
  }

  int64_t left_in_run(int64_t position) const {
    return dims_[0].size - (row_.ndim == 1 ? position : position % dims_[0].size);
  }

  char* base_of(int op) const { return op == kMatrix ? launch_.matrices : launch_.addresses[row_.tensor[op]]; }
  uint8_t* scales_of(int op) const { return reinterpret_cast<uint8_t*>(launch_.addresses[row_.tensor[op] + 1]); }
  int64_t stride_of(int op) const { return usage_.coded & bit(op) ? 1 : dims_[0].stride[op]; }

  int64_t offset_of(int op, int64_t position) const {
    int64_t offset = 0;
    for (int64_t d = 0; d < row_.ndim - 1; ++d) {
      offset += position % dims_[d].size * dims_[d].stride[op];
      position /= dims_[d].size;
    }
    return offset + position * dims_[row_.ndim - 1].stride[op];
  }

  char* locate(int op, int64_t position) {
    if (usage_.coded & bit(op)) return reinterpret_cast<char*>(decoded_[op - kFirst] + (position - decoded_from_));
    return in_tensor(op, position);
  }

  char* in_tensor(int op, int64_t position) const {
    return base_of(op) + row_.byte_offset[op] + offset_of(op, position) * size_of(usage_.formats[op]);
  }

  double in_place(int64_t position, int64_t count) {
    Pointers pointers{};
    for (int op = 0; op < kOperands; ++op) {
      if (usage_.used & bit(op)) pointers.at[op] = locate(op, position);
    }
    return sweep_(usage_.formats, k_, pointers, position, count);
  }

  // Strided data and tails go through the same vector code, so layout never changes a result.
  double through_tiles(int64_t position, int64_t count) {
    alignas(64) char tiles[kOperands][kTile * sizeof(typename L::Real)];
    const int64_t padded = (count + kStride<L> - 1) / kStride<L> * kStride<L>;
    Pointers pointers{};
    for (int op = 0; op < kOperands; ++op) {
      if (!(usage_.used & bit(op))) continue;
      pointers.at[op] = tiles[op];
      std::memset(tiles[op], 0, padded * size_of(usage_.formats[op]));
      if (k_.active) transfer</*kGather=*/true>(op, tiles[op], position, count);
    }
    const double sum = k_.active ? sweep_(usage_.formats, k_, pointers, position, padded) : 0;
    for (int op = 0; op < kOperands; ++op) {
      if (usage_.used & written_by(kPass) & bit(op)) transfer</*kGather=*/false>(op, tiles[op], position, count);
    }
    return sum;
  }

  template <bool kGather>
  void transfer(int op, char* tile, int64_t position, int64_t count) {
    switch (size_of(usage_.formats[op])) {
      case 2: return transfer_as<uint16_t, kGather>(op, tile, position, count);
      case 4: return transfer_as<uint32_t, kGather>(op, tile, position, count);
      default: return transfer_as<uint64_t, kGather>(op, tile, position, count);
    }
  }

  template <class Word, bool kGather>
  void transfer_as(int op, char* tile, int64_t position, int64_t count) {
    const int64_t stride = stride_of(op) * sizeof(Word);
    while (count > 0) {
      const int64_t run = std::min(count, left_in_run(position));
      char* first = locate(op, position);
      for (int64_t i = 0; i < run; ++i, tile += sizeof(Word)) {
        char* element = first + i * stride;
        write(kGather ? tile : element, read<Word>(kGather ? element : tile));
      }
      position += run;
      count -= run;
    }
  }

  const Launch& launch_;
  const Row& row_;
  const Dim* dims_;
  const Constants<typename L::Real> k_;
  const Usage& usage_;
  Sweep* const sweep_;
  int64_t decoded_from_ = 0;
  alignas(64) float decoded_[3][kDecoded];
};

template <class L, Pass kPass>
class SweepChoice {
 public:
  // Picking codecs inside the loop halves its speed. That is nothing beside Newton-Schulz, but AdamW gets a
  // loop for each mix of formats that its options lead to.
  explicit SweepChoice(const Usage& usage) : usage_(usage) {
    consider<Known<kFloat32>, Known<kBFloat16>>();
    if constexpr (kPass == kAdamW && L::kWidth > 1) {
      consider<Known<kFloat32, kFloat32, kBFloat16>>();
      consider_weights<kBFloat16, kAbsent, kFloat32, kRemainder>();
      consider_weights<kFloat16, kAbsent, kFloat32>();
    }
  }

  typename RowWalker<L, kPass>::Sweep* chosen = sweep<L, kPass, Unknown>;

 private:
  template <class... Mixes>
  void consider() {
    ((chosen = usage_.fits(Mixes::kFormats) ? sweep<L, kPass, Mixes> : chosen), ...);
  }

  template <Format kWeight, Format... kMasters>
  void consider_weights() {
    consider<Known<kWeight, kWeight, kFloat32, kMasters>..., Known<kWeight, kWeight, kBFloat16, kMasters>...,
             Known<kWeight, kFloat32, kFloat32, kMasters>..., Known<kWeight, kFloat32, kBFloat16, kMasters>...>();
  }

  const Usage& usage_;
};

template <class L, Pass kPass>
void run_pass(const Launch& launch, int64_t begin, int64_t end) {
  const Usage usage(launch, kPass);
  auto* const chosen = SweepChoice<L, kPass>(usage).chosen;
  for (int64_t chunk = begin; chunk < end; ++chunk) {
    launch.chunk_sums[chunk] = RowWalker<L, kPass>(launch, launch.chunk_rows[chunk], usage, chosen).run(chunk);
  }
}

template <class L>
void run(const Launch& launch, int64_t begin, int64_t end) {
  switch (launch.pass) {
    case kSumSquares: return run_pass<L, kSumSquares>(launch, begin, end);
    case kAdamW: return run_pass<L, kAdamW>(launch, begin, end);
    case kMomentum: return run_pass<L, kMomentum>(launch, begin, end);
    case kPack: return run_pass<L, kPack>(launch, begin, end);
    case kApply: return run_pass<L, kApply>(launch, begin, end);
    case kAverage: return run_pass<L, kAverage>(launch, begin, end);
  }
}
