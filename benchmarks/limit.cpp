// Measures the limit of the memory system, without devferry. `harness.py` compiles and loads this.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace {

constexpr std::size_t kLine = 64;
constexpr std::size_t kChunk = std::size_t{1} << 20;

template <class Work>
void on_all_cores(int cores, const Work& work) {
  std::vector<std::jthread> others(static_cast<std::size_t>(cores) - 1);
  for (std::jthread& other : others) other = std::jthread(work);
  work();
}

void stream_lines(std::byte* dst, const std::byte* src, std::size_t nbytes) {
#ifdef __AVX__
  for (std::size_t at = 0; at < nbytes; at += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(dst + at),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(src + at)));
  }
  _mm_sfence();
#elif defined(__x86_64__)
  for (std::size_t at = 0; at < nbytes; at += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(dst + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(src + at)));
  }
  _mm_sfence();
#else
  // AArch64 cores switch to streaming by themselves when whole lines are written in order.
  std::memcpy(dst, src, nbytes);
#endif
}

}  // namespace

/// Copies on all cores with streaming stores.
extern "C" void copy_at_limit(std::byte* dst, const std::byte* src, std::size_t nbytes, int cores) {
  const std::size_t head = std::min(nbytes, -reinterpret_cast<std::uintptr_t>(dst) % kLine);
  const std::size_t tail = nbytes - ((nbytes - head) % kLine);
  std::memcpy(dst, src, head);
  std::memcpy(dst + tail, src + tail, nbytes - tail);
  std::atomic<std::size_t> next = head;
  on_all_cores(cores, [&] {
    for (std::size_t at = next.fetch_add(kChunk); at < tail; at = next.fetch_add(kChunk)) {
      stream_lines(dst + at, src + at, std::min(kChunk, tail - at));
    }
  });
}

/// Reads `junk` on every core, which pushes all else out of the caches.
extern "C" void flush_caches(const volatile std::uint8_t* junk, std::size_t nbytes, int cores) {
  on_all_cores(cores, [&] {
    for (std::size_t at = 0; at < nbytes; at += kLine) static_cast<void>(junk[at]);
  });
}
