#pragma once

// Direct I/O moves data between a disk and our own memory without the page cache, which costs more
// CPU time than a fast disk leaves. It is only ever an attempt: ordinary I/O does whatever is
// refused.

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>

#include "devferry/store.hpp"
#include "support/arithmetic.hpp"
#include "support/files.hpp"

namespace devferry::detail {

/// Offsets, sizes and addresses must be multiples of this.
inline constexpr std::int64_t kDirectAlignment = 4 * kKiB;

/// Less data than this goes through the page cache, where it is ready for the next reader.
inline constexpr std::int64_t kMinDirectBytes = 8 * kMiB;

/// The pace that keeps a disk busy.
Pace disk_pace();

/// Lets half of the threads of `disk_pace` at the disk at once. The others copy and checksum
/// meanwhile, so one is ready the moment a request ends. Without it, requests tend to end together,
/// and the disk idles while all the threads copy. Use it with `std::scoped_lock`.
class DiskGate {
 public:
  void lock();
  void unlock();

 private:
  std::mutex mutex_;
  std::condition_variable opened_;
  int inside_ = 0;
};

bool is_aligned_for_direct_io(std::int64_t offset, std::span<const std::byte> bytes);

/// Opens `file` again for direct I/O, with the access mode `mode`. Empty if that is refused, or if
/// the file is not on a local disk: network and parallel file systems are slower without the cache.
Descriptor reopen_for_direct_io(const Descriptor& file, int mode);

}  // namespace devferry::detail
