// The limit of a disk: direct I/O in 4 MiB pieces from 8 threads, with no checksums.

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstddef>
#include <thread>
#include <vector>

namespace {

constexpr std::size_t kPiece = std::size_t{4} << 20;
constexpr int kThreads = 8;

template <class Transfer>
bool in_pieces(std::size_t nbytes, const Transfer& transfer) {
  std::atomic<std::size_t> next = 0;
  std::atomic<bool> is_whole = true;
  std::vector<std::thread> threads;
  threads.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    threads.emplace_back([&] {
      for (std::size_t at = next.fetch_add(kPiece); at < nbytes; at = next.fetch_add(kPiece)) {
        if (transfer(at) != static_cast<ssize_t>(kPiece)) is_whole = false;
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return is_whole;
}

}  // namespace

// `bytes` must be aligned to a page, and `nbytes` a multiple of the piece size.

extern "C" bool write_raw(const char* path, const char* bytes, std::size_t nbytes) {
  const int file = open(path, O_WRONLY | O_CREAT | O_DIRECT, 0644);
  const bool is_written =
      fallocate(file, 0, 0, static_cast<off_t>(nbytes)) == 0 &&
      in_pieces(nbytes, [&](std::size_t at) { return pwrite(file, bytes + at, kPiece, at); }) &&
      fsync(file) == 0;
  return close(file) == 0 && is_written;
}

extern "C" bool read_raw(const char* path, char* bytes, std::size_t nbytes) {
  const int file = open(path, O_RDONLY | O_DIRECT);
  const bool is_read =
      in_pieces(nbytes, [&](std::size_t at) { return pread(file, bytes + at, kPiece, at); });
  return close(file) == 0 && is_read;
}
