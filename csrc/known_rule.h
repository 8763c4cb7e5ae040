// The loops of the rules whose programs are known here, and so are compiled into them. They have the
// interpreter's bits, but keep their values in registers. Included inside an instruction set's namespace.
#include "known_rules.h"

template <class Own>
bool is_program_of(const Rule& rule) {
  const Program& program = rule.of_elements;
  const auto equals = [](const auto* given, int32_t count, const auto& own) {
    return count * sizeof *given == sizeof own && std::memcmp(given, own, sizeof own) == 0;
  };
  return rule.of_options.output_count == Own::kCoefficients &&
         equals(program.instructions, program.instruction_count, Own::kInstructions) &&
         equals(program.outputs, program.output_count, Own::kOutputs);
}

template <class L, class Own, size_t... kNumbers>
ALWAYS_INLINE void execute_known(typename L::Vec (*registers)[1], std::index_sequence<kNumbers...>) {
  (execute<L, 1>(Own::kInstructions[kNumbers], registers), ...);
}

// Returns how many elements it has run. It stops, before a turn, where the guard may be needed.
template <class L, class Own, class Formats>
__attribute__((flatten, noinline)) int64_t sweep_known(const StepScalars& scalars, const Constants<float> given,
                                                       const Pointers pointers, int64_t position, int64_t count) {
  using Vec = typename L::Vec;
  using Bits = typename L::Bits;
  constexpr int kMoments = std::size(Own::kOutputs) - 1;
  constexpr const Format* kFormats = Formats::kFormats;
  constexpr bool kInPairs = std::is_same_v<Formats, Known<kBFloat16>>;
  const Constants<float> k = given.as_usual(/*is_tracked=*/false);
  Vec coefficients[Own::kCoefficients];
  for (int n = 0; n < Own::kCoefficients; ++n) coefficients[n] = float(scalars.coefficients[n]) - Vec{};
  Bits counter = (lane_numbers<L>() * (kInPairs ? 2u : 1u) + uint32_t(position)) * kGolden + k.noise_key;
  Squares<L> untracked;

  for (int64_t i = 0; i < count; i += 2 * L::kWidth, counter += 2 * L::kWidth * kGolden) {
    Bits evens[kOperands] = {};
    const auto io_of = [&](int half) {
      const Bits noise = scramble(counter + half * (kInPairs ? 1 : L::kWidth) * kGolden);
      if constexpr (kInPairs) {
        return Alternate<L>{pointers.at, i, half != 0, noise, evens};
      } else {
        return Consecutive<L>{kFormats, pointers.at, i + half * L::kWidth, noise};
      }
    };
    Vec registers[2][Own::kRegisters][1];
    Bits most{};  // a NaN's bits are the largest
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      auto& own = registers[half];
      own[0][0] = io_of(half).load(kGrad) * k.grad_scale;
      for (int n = 0; n < kMoments; ++n) own[1 + n][0] = io_of(half).load(kState0 + n);
      for (int n = 0; n < Own::kCoefficients; ++n) own[1 + kMoments + n][0] = coefficients[n];
      execute_known<L, Own>(own, std::make_index_sequence<std::size(Own::kInstructions)>());
      most = larger(most, as_bits<L>(own[0][0]) & ~kSignBit);
      for (const int32_t output : Own::kOutputs) most = larger(most, as_bits<L>(own[output][0]) & ~kSignBit);
    }
    if (rarely(!L::all_below(as_floats<L>(most), kGuardLimit<float>))) return i;
#pragma GCC unroll 8
    for (int op = 0; op < kOperands; ++op) {
      const bool is_used = op <= kGrad + kMoments || (op == kMaster && kFormats[op] != kAbsent);
      if (is_used) __builtin_prefetch(pointers.at[op] + i * size_of(kFormats[op]) + 2 * kPrefetchBytes);
    }
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const auto& own = registers[half];
      const auto io = io_of(half);
      for (int n = 0; n < kMoments; ++n) io.store_moment(kState0 + n, own[Own::kOutputs[1 + n]][0]);
      descend<L>(io, k, own[Own::kOutputs[0]][0], own[0][0], Guard<L, false>{}, untracked);
    }
  }
  return count;
}

using KnownLoop = int64_t(const StepScalars&, Constants<float>, Pointers, int64_t, int64_t);

// Null unless the rule is one of these, and the formats are among the usual ones.
template <class L, class... Rules>
KnownLoop* known_loop(const Rule& rule, const Format* formats, std::tuple<Rules...>) {
  KnownLoop* loop = nullptr;
  const auto consider = [&](auto known) {
    using Formats = decltype(known);
    for (const int op : {kParam, kGrad, kState0, kState1, kState2, kMaster}) {
      const bool is_unused = (op == kState1 || op == kState2) && formats[op] == kAbsent;
      if (!is_unused && formats[op] != Formats::kFormats[op]) return;
    }
    ((loop = is_program_of<Rules>(rule) ? sweep_known<L, Rules, Formats> : loop), ...);
  };
  consider(Known<kFloat32>{}), consider(Known<kBFloat16>{});
  consider(Known<kBFloat16, kBFloat16, kFloat32, kFloat32>{}), consider(Known<kBFloat16, kBFloat16, kFloat32, kRemainder>{});
  return loop;
}
