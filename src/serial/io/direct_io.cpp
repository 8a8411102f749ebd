#include "serial/io/direct_io.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>

#include "serial/io/scratch.hpp"
#include "support/text.hpp"
#include "threads/thread_pool.hpp"

namespace devferry::detail {

Pace disk_pace() {
  // Eight threads fill one fast disk. Larger machines tend to have several.
  return {2 * kChunkBytes, std::clamp(thread_count(), 8, 16)};
}

void DiskGate::lock() {
  std::unique_lock lock(mutex_);
  opened_.wait(lock, [&] { return inside_ < disk_pace().depth / 2; });
  ++inside_;
}

void DiskGate::unlock() {
  const std::scoped_lock lock(mutex_);
  --inside_;
  opened_.notify_one();
}

bool is_aligned_for_direct_io(std::int64_t offset, std::span<const std::byte> bytes) {
  return (offset | bytes.size() | reinterpret_cast<std::uintptr_t>(bytes.data())) %
             kDirectAlignment ==
         0;
}

Descriptor reopen_for_direct_io(const Descriptor& file, int mode) {
  constexpr std::array<std::uint32_t, 5> kOnLocalDisks{EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC,
                                                       BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC,
                                                       OVERLAYFS_SUPER_MAGIC};
  struct statfs system{};
  if (fstatfs(file.number(), &system) != 0 ||
      std::ranges::count(kOnLocalDisks, static_cast<std::uint32_t>(system.f_type)) == 0) {
    return Descriptor();
  }
  return Descriptor(
      ::open(concat("/proc/self/fd/", file.number()).c_str(), mode | O_DIRECT | O_CLOEXEC));
}

}  // namespace devferry::detail
