// The C entry points: they pick an instruction set and spread a launch's chunks over threads.
#include <atomic>
#include <thread>
#include <vector>

#include "launch.h"

namespace fused_optim {
namespace {

constexpr int64_t kChunksPerThread = 4;  // less work than this is not worth waking a thread for
constexpr int64_t kLongestTurn = 64;     // long enough for the prefetchers, short enough to balance

Kernel* find_kernel(const char* name) {
  const auto is = [name](const char* other) { return std::strcmp(name, other) == 0; };
#if defined(__x86_64__)
  if (is("avx512") && __builtin_cpu_supports("avx512f")) return run_avx512;
  if (is("avx2") && __builtin_cpu_supports("avx2")) return run_avx2;  // F16C is older than AVX2
#elif defined(__aarch64__)
  if (is("neon")) return run_neon;
#endif
  return is("portable") ? run_portable : nullptr;
}

template <class Work>
void on_threads(int threads, const Work& work) {
#if defined(_OPENMP)
#pragma omp parallel num_threads(threads)
  work();
#else
  std::vector<std::thread> helpers;
  for (int i = 1; i < threads; ++i) helpers.emplace_back(work);
  work();
  for (std::thread& helper : helpers) helper.join();
#endif
}

void run_chunks(Kernel* kernel, const Launch& launch, int threads) {
  const int64_t chunks = launch.chunk_count;
  const int64_t least = launch.lines ? 1 : kChunksPerThread;  // a tile is up to 32 chunks
  if (threads < 2 || chunks < 2 * least) return kernel(launch, 0, chunks);
  threads = int(std::min<int64_t>(threads, chunks / least));
  const int64_t turn = std::clamp<int64_t>(chunks / (threads * 8), 1, kLongestTurn);
  std::atomic<int64_t> next{0};
  on_threads(threads, [&] {
    for (int64_t begin; (begin = next.fetch_add(turn)) < chunks;) {
      kernel(launch, begin, std::min(begin + turn, chunks));
    }
  });
}

bool has_loop_for(const Launch& launch) {
  if (launch.lines && launch.lines->updates_moments && is_int8(launch.formats[kState0])) return false;
  if (launch.lines) return launch.lines->pass >= 0 && launch.lines->pass < kLinePasses;
  if (launch.pass < 0 || launch.pass >= kPasses) return false;
  if (launch.pass == kSumSquares) return true;
  const Format* formats = launch.formats;
  const Format first = formats[kState0];
  if (follows_rule(launch.pass)) {
    const auto is_alike = [&](int op) { return formats[op] == kAbsent || is_int8(formats[op]) == is_int8(first); };
    return launch.rule && is_alike(kState1) && is_alike(kState2);
  }
  if (!is_int8(first)) return launch.pass != kMomentum && std::none_of(formats, formats + kOperands, is_int8);
  const auto fits = [&](int op) { return formats[op] == kAbsent || formats[op] == later_moments_beside(first); };
  return first == int8_format_of(launch.pass) && fits(kState1) && fits(kState2);
}

// In chunk order, so that the sums do not depend on the number of threads.
void sum_segments(const Launch& launch) {
  std::fill_n(launch.segment_sums, launch.segment_count, 0.0);
  for (int64_t chunk = 0; chunk < launch.chunk_count; ++chunk) {
    launch.segment_sums[launch.chunk_segments[chunk]] += launch.chunk_sums[chunk];
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int fused_optim_abi_version() { return kAbiVersion; }

// Null if this CPU cannot run the named instruction set.
Kernel* fused_optim_find_kernel(const char* name) { return find_kernel(name); }

void fused_optim_prepare(const Control* control, StepScalars* step_scalars) {
  prepare(*control, step_scalars);
}

// Makes a contiguous square matrix symmetric, from its lower half.
void fused_optim_mirror(void* matrix, int64_t side, int64_t element_size, int threads) {
  std::atomic<int64_t> remaining{(side + kBand - 1) / kBand};
  on_threads(threads, [&] {
    for (int64_t band; (band = --remaining) >= 0;) mirror_band(matrix, side, element_size, band);
  });
}

// False, with nothing written, for a pass or an 8-bit format that has no loop.
bool fused_optim_run(Kernel* kernel, const Launch* launch, int threads) {
  if (!has_loop_for(*launch)) return false;
  const Format* formats = launch->formats;
  if (std::count(formats, formats + kOperands, kFloat64)) kernel = run_float64;
  run_chunks(kernel, *launch, threads);
  if (!launch->lines && (launch->pass == kSumSquares || launch->pass == kMomentumAndNorm)) sum_segments(*launch);
  return true;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace fused_optim
