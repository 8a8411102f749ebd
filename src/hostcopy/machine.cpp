#include "hostcopy/machine.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <string_view>

#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// Falls back on a typical size if the C library does not report one, as on AArch64.
std::int64_t last_level_cache_bytes() {
#ifdef _SC_LEVEL3_CACHE_SIZE
  if (const std::int64_t size = sysconf(_SC_LEVEL3_CACHE_SIZE); size > 0) return size;
#endif
  return 16 * kMiB;
}

Machine detect_machine() {
  return {
      .kernels = &choose_kernels(std::getenv("DEVFERRY_SIMD")),
      // Small enough that the reads of one tile overlap the writes of the one before.
      .tile_bytes = 4 * kKiB,
      // Streaming stores are slower while both sides fit easily in the last-level cache. The size
      // is capped because server CPUs report the total of their caches, which no single core can
      // use.
      .min_stream_bytes = std::clamp(last_level_cache_bytes() / 8, 1 * kMiB, 4 * kMiB),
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
