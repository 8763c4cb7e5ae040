// The inner loop, over contiguous memory. Included inside an instruction set's namespace.
#include "codecs.h"
#include "blocks.h"
#include "passes.h"

// Where each operand's next element is.
struct Pointers {
  char* at[kOperands];
};

// The elements in one turn of the loop.
template <class L>
constexpr int64_t kStride = 2 * L::kWidth;

constexpr int64_t kPrefetchBytes = 256;  // worth about 5% of a clipped step; further gains nothing

// Formats that a loop is compiled for. With `Unknown`, it picks its codecs as it goes.
template <Format kOfParam, Format kOfGrad = kOfParam, Format kOfMoments = kOfParam, Format kOfMaster = kAbsent>
struct Known {
  static constexpr Format kFormats[kOperands] = {kOfParam,   kOfGrad,  kOfMoments, kOfMoments,
                                                 kOfMoments, kOfParam, kOfMaster};
};
using Unknown = Known<kAbsent>;

// Runs `count` elements, a multiple of kStride, of which the first is number `position` in its row.
// Returns the pass's sum of squares, if it has one.
template <class L, Pass kPass, class Mix>
__attribute__((flatten)) double sweep(const Format* formats, const Constants<typename L::Real> k,
                                      const Pointers pointers, int64_t position, int64_t count) {
  using Bits = typename L::Bits;
  constexpr bool kInPairs = std::is_same_v<Mix, Known<kBFloat16>>;
  const auto& at = pointers.at;
  Format format[kOperands];
  for (int op = 0; op < kOperands; ++op) format[op] = std::is_same_v<Mix, Unknown> ? formats[op] : Mix::kFormats[op];

  // Unrolled, so that each operand's values stay in registers.
  const auto for_each = [&](unsigned operands, auto action) {
#pragma GCC unroll 8
    for (int op = 0; op < kOperands; ++op) {
      if (operands & bit(op) && (op == kPeak ? k.amsgrad : op != kMaster || format[op] != kAbsent)) action(op);
    }
  };

  typename L::Sums sums{};
  Bits counter = (lane_numbers<L>() * (kInPairs ? 2u : 1u) + uint32_t(position)) * kGolden + k.noise_key;
  for (int64_t i = 0; i < count; i += kStride<L>, counter += uint32_t(kStride<L>) * kGolden) {
    for_each(used_by(kPass), [&](int op) {
      __builtin_prefetch(at[op] + i * size_of(format[op]) + kPrefetchBytes);
    });
    if constexpr (kInPairs) {
      Bits pairs[kOperands] = {};
      for_each(used_by(kPass), [&](int op) { pairs[op] = read<Bits>(at[op] + 2 * i); });
      run_lanes<L, kPass>(Alternate<L, false>{pairs}, k, counter, sums);
      run_lanes<L, kPass>(Alternate<L, true>{pairs}, k, counter + kGolden, sums);
      for_each(written_by(kPass), [&](int op) { write(at[op] + 2 * i, pairs[op]); });
    } else {
      run_lanes<L, kPass>(Consecutive<L>{format, at, i}, k, counter, sums);
      run_lanes<L, kPass>(Consecutive<L>{format, at, i + L::kWidth}, k, counter + L::kWidth * kGolden, sums);
    }
  }

  double parts[sizeof sums / sizeof(double)], total = 0;
  std::memcpy(parts, &sums, sizeof sums);
  for (double part : parts) total += part;
  return total;
}
