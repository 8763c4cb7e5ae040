// The inner loop, over contiguous memory. Included inside an instruction set's namespace.
#include "access.h"
#include "passes.h"

// Where each operand's next element is.
struct Pointers {
  char* at[kOperands];
  uint8_t* scales[kOperands];  // of 8-bit moments
};

constexpr int64_t kPrefetchBytes = 256;  // worth about 5% of a clipped step; further gains nothing

// Formats that a loop is compiled for. With `Unknown`, it picks its loads and stores as it goes.
template <Format kOfParam, Format kOfGrad = kOfParam, Format kOfMoments = kOfParam, Format kOfMaster = kAbsent>
struct Known {
  static constexpr Format kLater = later_moments_beside(kOfMoments);
  static constexpr Format kFormats[kOperands] = {kOfParam, kOfGrad, kOfMoments, kLater, kLater, kOfParam, kOfMaster};
};
using Unknown = Known<kAbsent>;
template <Pass kPass>
using UnknownButInt8 = Known<kAbsent, kAbsent, int8_format_of(kPass)>;

// Runs `count` elements, a multiple of kStride, of which the first is number `position` in its segment.
// Returns how many it has run: a loop for known formats stops where the guard may be needed.
template <class L, Pass kPass, class Formats>
__attribute__((flatten)) int64_t sweep(const Format* formats, const Constants<typename L::Real> k,
                                       const Pointers pointers, int64_t position, int64_t count, Totals& totals) {
  using Bits = typename L::Bits;
  constexpr bool kInPairs = std::is_same_v<Formats, Known<kBFloat16>>;
  constexpr bool kInBlocks = is_int8(Formats::kFormats[kState0]);
  constexpr bool kCanGuard = Formats::kFormats[kParam] == kAbsent;
  constexpr int64_t kStride = kInBlocks ? kBlock : 2 * L::kWidth;
  const auto& at = pointers.at;
  Format format[kOperands];
  for (int op = 0; op < kOperands; ++op) format[op] = Formats::kFormats[kParam] == kAbsent ? formats[op] : Formats::kFormats[op];

  // Unrolled, so that each operand's values stay in registers.
  const auto for_each = [&](unsigned operands, auto action) {
#pragma GCC unroll 8
    for (int op = 0; op < kOperands; ++op) {
      if (operands & bit(op) && (op == kState2 ? k.amsgrad : op != kMaster || format[op] != kAbsent)) action(op);
    }
  };

  Squares<L> squares;
  Bits counter = (lane_numbers<L>() * (kInPairs ? 2u : 1u) + uint32_t(position)) * kGolden + k.noise_key;
  int64_t i = 0;
  for (; i < count; i += kStride, counter += in_memory<uint32_t(kStride) * kGolden>) {
    for_each(used_by(kPass), [&](int op) {
      const char* ahead = at[op] + i * size_of(format[op]) + kPrefetchBytes;
      for (int64_t line = 0; line < kStride * size_of(format[op]); line += 64) __builtin_prefetch(ahead + line);
    });
    if (k.tracks_weights && i % squares.kRun == 0) squares.end_run();
    if constexpr (kInPairs) {
      Bits pairs[kOperands] = {};
      for_each(used_by(kPass), [&](int op) { pairs[op] = read<Bits>(at[op] + 2 * i); });
      const Alternate<L> ios[] = {{pairs, false, scramble(counter)}, {pairs, true, scramble(counter + kGolden)}};
      if (!run_lanes<L, kPass, kCanGuard>(ios, k, squares, [] {})) break;
      for_each(written_by(kPass), [&](int op) { write(at[op] + 2 * i, pairs[op]); });
    } else {
      constexpr int kVectors = kStride / L::kWidth;
      std::conditional_t<kInBlocks, InBlock<L, Formats>, Consecutive<L>> ios[kVectors];
      [[maybe_unused]] Bits waiting[kVectors][kOperands];
#pragma GCC unroll 8
      for (int n = 0; n < kVectors; ++n) {
        const Consecutive<L> io{format, at, i + n * L::kWidth, scramble(counter + uint32_t(n * L::kWidth) * kGolden)};
        if constexpr (kInBlocks) {
          ios[n] = {io, pointers.scales, waiting[n]};
        } else {
          ios[n] = io;
        }
      }
      const bool has_run = run_lanes<L, kPass, kCanGuard>(ios, k, squares, [&] {
        if constexpr (kInBlocks) {
          using First = Int8<Formats::kFormats[kState0]>;
          using Later = Int8<Formats::kFormats[kState1]>;
          const Bits first = peaks<L, First>(ios, kState0);
          const auto largest = L::largest(first, kPass == kAdamW ? peaks<L, Later>(ios, kState1) : first);
          encode<L, First>(ios, kState0, largest.first);
          if (kPass == kAdamW) encode<L, Later>(ios, kState1, largest.second);
          if (kPass == kAdamW && k.amsgrad) {
            const Bits peak = peaks<L, Later>(ios, kState2);
            encode<L, Later>(ios, kState2, L::largest(peak, peak).first);
          }
        }
      });
      if (!has_run) break;
    }
  }
  squares.add_to(totals, k);
  return i;
}
