#include "runtime/shareable/memory_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "devferry/error.hpp"
#include "support/arithmetic.hpp"
#include "support/machine_limits.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

/// Finding the spare memory means reading several files, so it is done once for this many bytes.
constexpr std::int64_t kBytesPerCheck = 16 * kMiB;

/// A signal makes the kernel undo a whole `fallocate`. Short ones finish between a profiler's.
constexpr std::int64_t kBytesPerCommit = 2 * kMiB;

/// With its usual settings the kernel refuses no pages. It kills some process instead.
void check_spare_memory(std::int64_t nbytes) {
  static std::atomic<std::int64_t> unchecked = 0;
  if (unchecked.fetch_add(nbytes) + nbytes < kBytesPerCheck) return;
  const std::optional<std::int64_t> spare = spare_memory("/");
  if (spare && nbytes > *spare - (2 * kBytesPerCheck)) {
    unchecked = kBytesPerCheck;
    fail<OutOfMemoryError>("cannot allocate ", nbytes, " bytes of shareable host memory: the ",
                           "machine or its control group has only ", *spare, " to spare");
  }
  unchecked = 0;
}

Descriptor open_again(int descriptor, int mode) {
  Descriptor opened(open(concat("/proc/thread-self/fd/", descriptor).c_str(), mode | O_CLOEXEC));
  if (!opened) fail_to_share("opening shared memory through /proc");
  return opened;
}

struct flock lock_request(int type, ByteRange range) {
  struct flock request{};
  request.l_type = static_cast<short>(type);
  request.l_whence = SEEK_SET;
  request.l_start = range.begin;
  request.l_len = range.size();
  return request;
}

/// The bytes of some lock of another opening that meets `range`. If the kernel does not answer, all
/// of `range` counts as locked.
std::optional<ByteRange> find_lock(int descriptor, ByteRange range) {
  struct flock request = lock_request(F_WRLCK, range);
  if (fcntl(descriptor, F_OFD_GETLK, &request) != 0) return range;
  if (request.l_type == F_UNLCK) return std::nullopt;
  return ByteRange{request.l_start,
                   request.l_len == 0 ? range.end : request.l_start + request.l_len};
}

}  // namespace

MemoryFile MemoryFile::create(std::int64_t nbytes) {
  // Going past this limit raises a signal.
  if (rlimit limit{};
      getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_greater(nbytes, limit.rlim_cur)) {
    fail<OutOfMemoryError>("cannot allocate ", nbytes,
                           " bytes of shareable host memory: it counts ",
                           "as a file, and `ulimit -f` allows only ", limit.rlim_cur, " bytes");
  }
  Descriptor file(memfd_create("devferry", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ftruncate(file.number(), nbytes) != 0 ||
      fcntl(file.number(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    fail_to_share("creating shared memory");
  }
  return MemoryFile(std::move(file));
}

MemoryFile MemoryFile::reopen() const { return MemoryFile(open_again(descriptor(), O_RDWR)); }

MemoryFile MemoryFile::exchange(const MemoryFile& other) const {
  MemoryFile old(Descriptor(fcntl(descriptor(), F_DUPFD_CLOEXEC, 0)));
  if (!old || dup3(other.descriptor(), descriptor(), O_CLOEXEC) < 0) {
    fail_to_share("holding shared memory");
  }
  return old;
}

void MemoryFile::commit(ByteRange range) const {
  check_spare_memory(range.size());
  for (std::int64_t next = range.begin; next < range.end;) {
    const std::int64_t count = std::min(kBytesPerCommit, range.end - next);
    if (fallocate(descriptor(), 0, next, count) == 0) {
      next += count;
    } else if (errno != EINTR) {
      fail_to_share("allocating shareable host memory");
    }
  }
}

void MemoryFile::discard(ByteRange range) const {
  fallocate(descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, range.begin, range.size());
}

std::string MemoryFile::read(ByteRange range) const {
  std::string bytes(static_cast<std::size_t>(range.size()), '\0');
  for (std::int64_t done = 0; done < range.size();) {
    const ssize_t count =
        pread(descriptor(), bytes.data() + done, range.size() - done, range.begin + done);
    if (count <= 0) fail_to_share("reading shared memory");
    done += count;
  }
  return bytes;
}

std::shared_ptr<std::byte> MemoryFile::map(std::int64_t nbytes, bool readonly) const {
  // A mapping keeps its opening alive, in forked children too, and with it any locks.
  const Descriptor lockless = open_again(descriptor(), readonly ? O_RDONLY : O_RDWR);
  const auto size = static_cast<std::size_t>(nbytes);
  void* start = mmap(nullptr, size, readonly ? PROT_READ : PROT_READ | PROT_WRITE, MAP_SHARED,
                     lockless.number(), 0);
  if (start == MAP_FAILED) fail_to_share("mapping shared memory");
  // Writing a core dump would give pages to all of the file.
  madvise(start, size, MADV_DONTDUMP);
  return {static_cast<std::byte*>(start), [size](std::byte* address) { munmap(address, size); }};
}

void MemoryFile::lock(ByteRange range) const {
  struct flock request = lock_request(F_RDLCK, range);
  if (fcntl(descriptor(), F_OFD_SETLK, &request) != 0) fail_to_share("holding shared memory");
}

void MemoryFile::unlock(ByteRange range) const {
  struct flock request = lock_request(F_UNLCK, range);
  fcntl(descriptor(), F_OFD_SETLK, &request);
}

bool MemoryFile::is_locked_elsewhere(ByteRange range) const {
  return find_lock(descriptor(), range).has_value();
}

bool MemoryFile::discard_unlocked(ByteRange range) const {
  const auto blocks_in_use = [this] {
    struct stat status{};
    fstat(descriptor(), &status);
    return status.st_blocks;
  };
  const auto before = blocks_in_use();
  for (std::vector<ByteRange> left = {range}; !left.empty();) {
    const ByteRange part = left.back();
    left.pop_back();
    if (const std::optional<ByteRange> locked = find_lock(descriptor(), part)) {
      if (part.begin < locked->begin) left.push_back({part.begin, locked->begin});
      if (locked->end < part.end) left.push_back({locked->end, part.end});
    } else {
      discard(part);
    }
  }
  return blocks_in_use() < before;
}

void fail_to_share(const char* action) {
  const int error = errno;
  const std::string text = concat(action, " failed: ", std::generic_category().message(error));
  if (error == ENOMEM || error == ENOSPC || error == ENOBUFS) throw OutOfMemoryError(text);
  const bool lacks_descriptors = error == EMFILE || error == ETOOMANYREFS;
  fail<DeviceError>(text, lacks_descriptors ? "; close some files, or raise `ulimit -n`" : "");
}

}  // namespace devferry::detail
