// The passes that follow a rule. They interpret its program on runs of elements that stay in L1, so any rule
// runs without a compiler. Included inside an instruction set's namespace, after sweep.h.
#include "operations.h"
#include "known_rule.h"

template <Format kFormat>
using FormatTag = std::integral_constant<Format, kFormat>;

// Calls `action` with the format as a constant, so that its loop is compiled for that one.
template <Format... kFormats, class Action>
inline void with_format(Format format, Action action) {
  (void)((format == kFormats && (action(FormatTag<kFormats>{}), true)) || ...);
}

template <class L, Pass kPass>
class RuleSweeper {
  using Real = typename L::Real;
  using Vec = typename L::Vec;
  using Bits = typename L::Bits;
  static constexpr int64_t kRun = 128;  // elements
  static constexpr int kVectors = kRun / L::kWidth, kInBlock = kBlock / L::kWidth;

 public:
  using Register = Vec[kVectors];

  RuleSweeper(const Rule& rule, const StepScalars& scalars, const Format* formats, const Constants<Real>& k,
              const Pointers& pointers, Register* registers)
      : program_(rule.of_elements), moments_(program_.output_count - 1), formats_(formats), k_(k),
        pointers_(pointers), registers_(registers) {
    for (int n = 0; n < rule.of_options.output_count; ++n) {
      std::fill_n(registers_[1 + moments_ + n], kVectors, Real(scalars.coefficients[n]) - Vec{});
    }
    for (int op = 0; op < kOperands; ++op) is_noisy_ |= formats[op] != kAbsent && size_of(formats[op]) < 4;
  }

  // Runs `count` elements, of which those after the first `valid` only fill up a turn.
  void sweep(int64_t position, int64_t count, int64_t valid, Totals& totals) {
    Squares<L> squares;
    for (begin_ = 0; begin_ < count; begin_ += kRun) {
      vectors_ = std::min(kRun, count - begin_) / L::kWidth;
      load(squares);
      execute<L, kVectors>(program_, registers_);
      for (int n = 0; n <= moments_; ++n) results_[n] = registers_[program_.outputs[n]];
      if (is_noisy_) draw_noise(position + begin_);
      const int64_t left = valid - begin_;
      if (rarely(left < vectors_ * L::kWidth || (k_.guards && !is_sound()))) {
        store</*kCanGuard=*/true>(hold_back(left, squares), squares);
      } else {
        store</*kCanGuard=*/false>(nullptr, squares);
      }
    }
    squares.add_to(totals, k_);
  }

 private:
  template <class Action>
  void each_vector(Action action) const {
    const int64_t begin = begin_;
#pragma GCC unroll 4
    for (int n = 0, count = vectors_; n < count; ++n) action(n, begin + n * L::kWidth);
  }

  // The other operands' lines are asked for while the arithmetic runs.
  static void prefetch(const char* at, Format format, int n, int64_t i) {
    if (n * L::kWidth * size_of(format) % 64 == 0) __builtin_prefetch(at + (i + 2 * kRun) * size_of(format));
  }

  template <class Action>
  static void with_float(Format format, Action action) {
    with_format<kFloat32, kBFloat16, kFloat16, kFloat64>(format, action);
  }

  template <class Action>
  static void with_int8(Format format, Action action) {
    with_format<kInt8AdamFirst, kInt8AdamSecond, kInt8Momentum>(format, action);
  }

  void load(Squares<L>& squares) {
    with_float(formats_[kGrad], [&, at = pointers_.at[kGrad], to = registers_[0], scale = k_.grad_scale](auto format) {
      each_vector([=](int n, int64_t i) { prefetch(at, format, n, i), to[n] = load_float<L>(format, at, i) * scale; });
      if (!k_.tracks_gradient) return;
      each_vector([&](int, int64_t i) { L::add_squares(squares.gradient, load_float<L>(format, at, i)); });
    });
    for (int op = kState0; op < kState0 + moments_; ++op) {
      const char* at = pointers_.at[op];
      Vec* to = registers_[1 + op - kState0];
      with_float(formats_[op], [&](auto format) {
        each_vector([=](int n, int64_t i) { to[n] = load_float<L>(format, at, i); });
      });
      with_int8(formats_[op], [&](auto format) {
        for (int n = 0; n < vectors_; n += kInBlock) {
          const int64_t i = begin_ + n * L::kWidth;
          Widened<kBlock> codes;
          widen<Int8<format>, /*kInPairs=*/false>(at + i, codes);
          const uint8_t scale = pointers_.scales[op][i / kBlock];
          for (int m = 0; m < kInBlock; ++m) to[n + m] = decoded<L>(codes.halves + m * L::kWidth, scale);
        }
      });
    }
  }

  void draw_noise(int64_t position) {
    Bits counter = (lane_numbers<L>() + uint32_t(position)) * kGolden + k_.noise_key;
    each_vector([&](int n, int64_t) { noise_[n] = scramble(counter), counter += L::kWidth * kGolden; });
  }

  // It may raise a false alarm, since it judges sums.
  bool is_sound() const {
    Vec totals[2] = {};
    for (int result = -1; result <= moments_; ++result) {
      const Vec* values = result < 0 ? registers_[0] : results_[result];
      for (int n = 0; n < vectors_; n += 2) totals[0] += absolute(values[n]), totals[1] += absolute(values[n + 1]);
    }
    return L::all_below(totals[0] + totals[1], kGuardLimit<Real>);
  }

  // Keeps the old moments where the guard objects, and beyond the end. Returns the sizes that the guard judges.
  const Vec* hold_back(int64_t left, Squares<L>& squares) {
    constexpr Real kLimit = kGuardLimit<Real>;
    Real numbers[L::kWidth];
    for (int n = 0; n < vectors_; ++n) {
      Vec size{};
      for (int result = -1; k_.guards && result <= moments_; ++result) {
        size = absolute(result < 0 ? registers_[0][n] : results_[result][n]) < kLimit ? size : Vec{} + kLimit;
      }
      for (int lane = 0; lane < L::kWidth; ++lane) numbers[lane] = n * L::kWidth + lane;
      const auto is_inside = read<Vec>(numbers) < Real(left);
      squares.is_guarded |= !L::all_below(is_inside ? size : Vec{}, kLimit);
      sizes_[n] = size = is_inside ? size : Vec{} + kLimit;
      held_[0][n] = size < kLimit ? results_[0][n] : Vec{} + Real(NAN);
      for (int m = 1; m <= moments_; ++m) held_[m][n] = size < kLimit ? results_[m][n] : registers_[m][n];
    }
    for (int n = 0; n <= moments_; ++n) results_[n] = held_[n];
    return sizes_;
  }

  struct ToEncode {
    Vec value;
    Bits noise;
    Vec moment(int) const { return value; }
  };

  template <class C>
  void store_codes(int op, const Vec* values) const {
    for (int n = 0; n < vectors_; n += kInBlock) {
      ToEncode block[kInBlock];
      for (int m = 0; m < kInBlock; ++m) {
        const typename L::Floats value = values[n + m];
        block[m] = {C::kSigned ? value : as_floats<L>(as_bits<L>(value) & ~kSignBit), noise_[n + m]};
      }
      const int64_t i = begin_ + n * L::kWidth;
      const Bits most = peaks<L, C>(block, op);
      pointers_.scales[op][i / kBlock] = encode<L, C, false>(block, op, L::largest(most, most).first, pointers_.at[op] + i);
    }
  }

  template <bool kCanGuard>
  void store(const Vec* sizes, Squares<L>& squares) {
    const Bits* noise = noise_;
    for (int op = kState0; op < kState0 + moments_; ++op) {
      char* at = pointers_.at[op];
      const Vec* values = results_[1 + op - kState0];
      with_float(formats_[op], [&](auto format) {
        each_vector([=](int n, int64_t i) {
          prefetch(at, format, n, i), store_float<L>(format, at, i, values[n], nudge_for(op, noise[n]));
        });
      });
      with_int8(formats_[op], [&](auto format) { store_codes<Int8<format>>(op, values); });
    }
    const Vec *direction = results_[0], *grad = registers_[0];
    if constexpr (kPass == kDirection) {
      return each_vector([&](int n, int64_t i) {
        Consecutive<L>{formats_, pointers_.at, i, {}}.store(kMatrix, direction[n]);
      });
    }
    const auto descend_in = [&, k = k_, pointers = pointers_](const Format* formats) {
      each_vector([&](int n, int64_t i) {
        for (const int op : {kParam, kMaster}) {
          if (formats[op] != kAbsent) prefetch(pointers.at[op], formats[op], n, i);
        }
        const Consecutive<L> io{formats, pointers.at, i, noise[n]};
        descend<L>(io, k, direction[n], grad[n], Guard<L, kCanGuard>{kCanGuard ? sizes[n] : Vec{}}, squares);
        if (rarely(k.tracks_weights) && (i + L::kWidth) % squares.kRun == 0) squares.end_run();
      });
    };
    if (kCanGuard || L::kWidth == 1) return descend_in(formats_);
    with_format<kFloat32, kBFloat16, kFloat16>(formats_[kParam], [&](auto param) {
      with_format<kAbsent, kFloat32, kRemainder>(formats_[kMaster], [&](auto master) {
        descend_in(Known<decltype(param)::value, kAbsent, kAbsent, master>::kFormats);
      });
    });
  }

  const Program& program_;
  const int moments_;
  const Format* const formats_;
  const Constants<Real> k_;
  const Pointers pointers_;
  Register* const registers_;  // the gradient, the moments, the coefficients, and then the program's own
  bool is_noisy_ = false;
  int64_t begin_ = 0;  // of this run
  int vectors_ = 0;    // in this run
  const Vec* results_[4];
  Register held_[4], sizes_;
  Bits noise_[kVectors] = {};
};

template <class L, Pass kPass>
__attribute__((flatten)) void sweep_rule(const Rule& rule, const StepScalars& scalars, const Format* formats,
                                         const Constants<typename L::Real>& k, const Pointers& pointers,
                                         int64_t position, int64_t count, int64_t valid, Totals& totals) {
  using Loops = RuleSweeper<L, kPass>;
  const size_t size = rule.of_elements.register_count * sizeof(typename Loops::Register);
  auto* registers = static_cast<typename Loops::Register*>(__builtin_alloca_with_align(size, 512));
  std::memset(registers, 0, size);  // a short run leaves the ends of its registers as they are
  Loops(rule, scalars, formats, k, pointers, registers).sweep(position, count, valid, totals);
}
