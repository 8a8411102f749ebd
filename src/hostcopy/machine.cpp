#include "hostcopy/machine.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>

#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace devferry::detail::hostcopy {
namespace {

struct Caches {
  std::int64_t level2 = 512 * kKiB;
  std::int64_t level3 = 16 * kMiB;
};

/// Falls back on typical sizes if the C library does not report them, as on AArch64.
Caches detect_caches() {
  Caches caches;
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const std::int64_t size = sysconf(_SC_LEVEL2_CACHE_SIZE); size > 0) caches.level2 = size;
  if (const std::int64_t size = sysconf(_SC_LEVEL3_CACHE_SIZE); size > 0) caches.level3 = size;
#endif
  return caches;
}

/// Intel's processors stream a long run faster from several addresses at once, and AMD's from one.
std::int64_t max_stream_piece() {
#ifdef __x86_64__
  if (__builtin_cpu_is("amd")) return kMaxUnsplitBytes;
#endif
  return std::numeric_limits<std::int64_t>::max();
}

Machine detect_machine() {
  const Caches caches = detect_caches();
  return {
      .kernels = &choose_kernels(std::getenv("DEVFERRY_SIMD")),
      // Small enough that the reads of one tile overlap the writes of the one before.
      .tile_bytes = 4 * kKiB,
      // A block and the next one share the second-level cache with the lines being written.
      .block_bytes = std::clamp(caches.level2 / 4, 32 * kKiB, 128 * kKiB),
      // Streaming stores are slower while both sides fit easily in the last-level cache. The size
      // is capped because server CPUs report the total of their caches, which no single core can
      // use.
      .min_stream_bytes = std::clamp(caches.level3 / 8, 1 * kMiB, 4 * kMiB),
      .max_stream_piece = max_stream_piece(),
      // Some 50 microseconds of work, which is about what waking a thread takes.
      .task_bytes = 512 * kKiB,
  };
}

}  // namespace

const Machine& this_machine() {
  static const Machine machine = detect_machine();
  return machine;
}

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> kernels;
#ifdef __x86_64__
  // Requiring VBMI also leaves out the processors that 512-bit vectors slow down the most.
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi")) {
    kernels.push_back(&kAvx512Kernels);
  }
  if (__builtin_cpu_supports("avx2")) kernels.push_back(&kAvx2Kernels);
#elif defined(__aarch64__)
  kernels.push_back(&kNeonKernels);
#endif
  kernels.push_back(&kPortableKernels);
  return kernels;
}

const Kernels& choose_kernels(const char* setting) {
  const std::string_view wanted = setting == nullptr ? "" : setting;
  std::string names;
  for (const Kernels* kernels : available_kernels()) {
    if (wanted.empty() || wanted == kernels->name) return *kernels;
    names += concat(names.empty() ? "" : " or ", kernels->name);
  }
  fail<std::invalid_argument>("DEVFERRY_SIMD must be ", names, " on this CPU, not '", wanted, "'");
}

}  // namespace devferry::detail::hostcopy
