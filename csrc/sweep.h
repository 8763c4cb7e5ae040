// The inner loops, over contiguous memory. Included inside an instruction set's namespace.
#include "access.h"
#include "passes.h"

// Where each operand's next element is.
struct Pointers {
  char* at[kOperands];
  uint8_t* scales[kOperands];  // of 8-bit moments
};

constexpr int64_t kPrefetchBytes = 256;  // worth about 5% of a clipped step; further gains nothing
constexpr int64_t kLongestRun = 256;     // elements, whose scratch stays well inside L1

// Formats that a loop is compiled for. With `Unknown`, it picks its loads and stores as it goes.
template <Format kOfParam, Format kOfGrad = kOfParam, Format kOfMoments = kOfParam, Format kOfMaster = kAbsent>
struct Known {
  static constexpr Format kLater = later_moments_beside(kOfMoments);
  static constexpr Format kFormats[kOperands] = {kOfParam, kOfGrad, kOfMoments, kLater, kLater, kOfParam, kOfMaster};
};
using Leanest = Known<kBFloat16, kBFloat16, kInt8AdamFirst>;
using Unknown = Known<kAbsent>;
template <Pass kPass>
using UnknownButInt8 = Known<kAbsent, kAbsent, int8_format_of(kPass)>;

// Takes a run of elements through the phases of a pass, each in a loop of its own. In one loop, AdamW would be a
// long chain through a root, a quotient and a block's maximum, of which a CPU cannot keep enough under way.
template <class L, Pass kPass, class Formats>
class Sweeper {
  using Real = typename L::Real;
  using Vec = typename L::Vec;
  using Bits = typename L::Bits;
  using First = Int8<int8_format_of(kPass)>;
  using Later = Int8<kInt8AdamSecond>;
  static constexpr bool kInPairs = std::is_same_v<Formats, Known<kBFloat16>> || std::is_same_v<Formats, Leanest>;
  static constexpr bool kInBlocks = is_int8(Formats::kFormats[kState0]);
  static constexpr bool kCanGuard = Formats::kFormats[kParam] == kAbsent;
  static constexpr int64_t kStride = kInBlocks ? kBlock : 2 * L::kWidth;  // the elements of one turn
  static constexpr int kVectors = kStride / L::kWidth;
  static constexpr bool kIsNarrow = kInBlocks || (kPass == kAdamW && Formats::kFormats[kState0] == kBFloat16);

 public:
  // With wide moments memory is the limit, so a run is one turn, which stays in registers.
  static constexpr int64_t kRun = kIsNarrow ? std::min(kLongestRun, Squares<L>::kRun) : kStride;

  // What each loop leaves for the next.
  struct Turn {
    Pending<L> pending[kVectors];
    Widened<kInBlocks ? kBlock : 1> widened[3];  // by moment
    uint32_t largest[3];                         // likewise
  };
  using Turns = Turn[kRun / kStride];

  Sweeper(const Format* given, const Constants<Real>& k, const Pointers& pointers, int64_t position)
      : k_(k),
        pointers_(pointers),
        counter_((lane_numbers<L>() * (kInPairs ? 2u : 1u) + uint32_t(position)) * kGolden + k.noise_key) {
    if (kCanGuard) std::copy_n(given, kOperands, given_formats_);
  }

  // Choosing for each lane would slow the loops that are bound by arithmetic. So without `kCanGuard` it only looks,
  // and returns false, with nothing stored, if the guard may be needed.
  bool run(int64_t begin, int64_t end, Turns& turns, Squares<L>& squares) {
    const auto each_turn = [&](auto action) {
      if (kRun == kStride) return action(begin, turns[0]);
      Turn* turn = turns;
#pragma GCC unroll 1
      for (int64_t i = begin; i < end; i += kStride) action(i, *turn++);
    };
    if (!kCanGuard && kPass == kApply && k_.keeps_matrix) return false;
    if constexpr (kInBlocks) each_turn([&](int64_t i, Turn& turn) { widen_codes(i, turn); });
    if constexpr (written_by(kPass) & bit(kState0)) {
      Vec total{};
      each_turn([&](int64_t i, Turn& turn) { total += begin_turn(i, turn, squares); });
      if (!kCanGuard && k_.guards && !L::all_below(total, kGuardLimit<Real>)) return false;
      if (rarely(k_.tracks_gradient)) each_turn([&](int64_t i, Turn& turn) { track_gradient(i, turn, squares); });
    } else {
      draw_noise(turns[0]);
    }
    const auto finish = [&](const Constants<Real>& k) {
      each_turn([&](int64_t i, Turn& turn) { finish_turn(i, turn, k, squares); });
    };
    if (kInPairs && kPass == kAdamW && k_.is_usual()) {
      k_.tracks_weights ? finish(k_.as_usual(true)) : finish(k_.as_usual(false));
    } else {
      finish(k_);
    }
    if constexpr (kInBlocks) each_turn([&](int64_t i, Turn& turn) { encode_moments(i, turn); });
    if (rarely(k_.tracks_weights) && end % squares.kRun == 0) squares.end_run();
    return true;
  }

 private:
  // Clang would not see that a copy of known formats is constant.
  const Format* formats() const { return kCanGuard ? given_formats_ : Formats::kFormats; }

  // These two are unrolled, so that values stay in registers.
  template <class Action>
  void each_operand(unsigned operands, Action action) const {
#pragma GCC unroll 8
    for (int op = 0; op < kOperands; ++op) {
      const bool is_present = op == kState2 ? rarely(k_.amsgrad) : op != kMaster || formats()[op] != kAbsent;
      if (operands & bit(op) && is_present) action(op);
    }
  }

  template <class Action>
  void each_vector(int64_t i, const Turn& turn, Action action) const {
    [[maybe_unused]] Bits evens[kOperands] = {};
#pragma GCC unroll 8
    for (int n = 0; n < kVectors; ++n) {
      const auto with_moments = [&](auto io, int offset) {
        if constexpr (kInBlocks) {
          action(InBlock<L, decltype(io)>{io, turn.widened, offset, pointers_.scales, uint64_t(i) / kBlock}, n);
        } else {
          action(io, n);
        }
      };
      const Bits noise = turn.pending[n].noise;
      if constexpr (kInPairs) {
        const int pair = n / 2 * L::kWidth, is_odd = n % 2;
        with_moments(Alternate<L>{pointers_.at, i + 2 * pair, is_odd != 0, noise, evens}, pair + is_odd * kBlock / 2);
      } else {
        with_moments(Consecutive<L>{formats(), pointers_.at, i + n * L::kWidth, noise}, n * L::kWidth);
      }
    }
  }

  void widen_codes(int64_t i, Turn& turn) const {
    each_operand(written_by(kPass) & kMoments, [&](int op) {
      const char* codes = pointers_.at[op] + i;
      auto& widened = turn.widened[op - kState0];
      op == kState0 ? widen<First, kInPairs>(codes, widened) : widen<Later, kInPairs>(codes, widened);
    });
  }

  // It draws for the turns in order, so the counter only ever steps forward.
  void draw_noise(Turn& turn) {
    constexpr uint32_t kToNext = kInPairs ? 1 : L::kWidth, kToNextTwo = 2 * L::kWidth - kToNext;
#pragma GCC unroll 8
    for (int n = 0; n < kVectors; ++n) {
      turn.pending[n].noise = scramble(counter_);
      counter_ += n % 2 ? in_memory<kToNextTwo * kGolden> : in_memory<kToNext * kGolden>;
    }
  }

  Vec begin_turn(int64_t i, Turn& turn, Squares<L>& squares) {
    draw_noise(turn);
    Vec total;
    each_vector(i, turn, [&](const auto& io, int n) {
      const Vec size = begin_lanes<L, kPass, kCanGuard>(io, k_, squares, turn.pending[n]);
      total = n ? total + size : size;
    });
    if constexpr (kInBlocks) {
      const Bits first = peaks<L, First>(turn.pending, kState0);
      const auto both = L::largest(first, kPass == kAdamW ? peaks<L, Later>(turn.pending, kState1) : first);
      turn.largest[0] = both.first, turn.largest[1] = both.second;
      if (kPass == kAdamW && rarely(k_.amsgrad)) {
        const Bits third = peaks<L, Later>(turn.pending, kState2);
        turn.largest[2] = L::largest(third, third).first;
      }
    }
    return total;
  }

  void track_gradient(int64_t i, const Turn& turn, Squares<L>& squares) const {
    each_vector(i, turn, [&](const auto& io, int) { L::add_squares(squares.gradient, io.load(kGrad)); });
  }

  void finish_turn(int64_t i, const Turn& turn, const Constants<Real>& k, Squares<L>& squares) const {
    each_operand(used_by(kPass), [&](int op) {
      const int64_t size = size_of(formats()[op]);
      const char* ahead = pointers_.at[op] + i * size + (kIsNarrow ? 2 * kLongestRun * size : kPrefetchBytes);
      for (int64_t line = 0; line < kStride * size; line += 64) __builtin_prefetch(ahead + line);
    });
    each_vector(i, turn, [&](const auto& io, int n) {
      finish_lanes<L, kPass, kCanGuard>(io, k, squares, turn.pending[n]);
    });
  }

  void encode_moments(int64_t i, const Turn& turn) const {
    each_operand(written_by(kPass) & kMoments, [&](int op) {
      const uint32_t largest = turn.largest[op - kState0];
      char* const codes = pointers_.at[op] + i;
      uint8_t& scale = pointers_.scales[op][uint64_t(i) / kBlock];
      scale = op == kState0 ? encode<L, First, kInPairs>(turn.pending, op, largest, codes)
                            : encode<L, Later, kInPairs>(turn.pending, op, largest, codes);
    });
  }

  const Constants<Real> k_;
  const Pointers pointers_;
  Format given_formats_[kOperands];
  Bits counter_;
};

// Runs `count` elements, in whole turns, of which the first is number `position` in its segment.
// Returns how many it has run: a loop for known formats stops where the guard may be needed.
template <class L, Pass kPass, class Formats>
__attribute__((flatten)) int64_t sweep(const Format* formats, const Constants<typename L::Real> k,
                                       const Pointers pointers, int64_t position, int64_t count, Totals& totals) {
  using Loops = Sweeper<L, kPass, Formats>;
  Loops loops(formats, k, pointers, position);
  typename Loops::Turns turns;
  Squares<L> squares;
  int64_t done = 0;
  while (done < count) {
    const int64_t end = std::min(done + Loops::kRun, count);
    if (!loops.run(done, end, turns, squares)) break;
    done = end;
  }
  squares.add_to(totals, k);
  return done;
}
