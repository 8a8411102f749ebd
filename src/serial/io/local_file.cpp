#include "serial/io/local_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "devferry/error.hpp"
#include "serial/format/leaves.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

/// Whether `file` can stay open while leaving half of the process's descriptor limit to the rest of
/// the program. The system assigns the lowest free number, so the number shows how many descriptors
/// are in use.
bool can_stay_open(const Descriptor& file) {
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 && std::cmp_less(file.number(), limit.rlim_cur / 2);
}

bool is_same(const timespec& a, const timespec& b) {
  return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

}  // namespace

void fail_on_file(const char* action, const std::filesystem::path& path) {
  const std::error_code code(errno, std::generic_category());
  throw std::filesystem::filesystem_error(action, path, code);
}

void check_path(const std::filesystem::path& path) {
  if (path.native().find('\0') != std::string::npos) {
    fail<std::invalid_argument>("the path ", in_quotes(path.native()), " has a null byte");
  }
}

Descriptor open_folder_of(const std::filesystem::path& file) {
  const std::filesystem::path folder = file.has_parent_path() ? file.parent_path() : ".";
  return Descriptor(::open(folder.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
}

bool sync_folder(const Descriptor& parent, const char* name) {
  // A folder that is writable but not readable cannot be synced, and some file systems cannot sync
  // folders at all.
  const Descriptor listing(openat(parent.number(), name, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  return !listing || fsync(listing.number()) == 0 || errno == EINVAL;
}

void refuse_file(const std::filesystem::path& path, std::string_view reason) {
  fail<FormatError>("cannot read ", in_quotes(path.native()), ": ", reason);
}

LocalFile::LocalFile(std::filesystem::path path) : LocalFile(std::move(path), nullptr, {}) {}

LocalFile::LocalFile(std::filesystem::path path, std::shared_ptr<const Descriptor> folder,
                     std::string name)
    : path_(std::move(path)),
      folder_(std::move(folder)),
      name_(std::move(name)),
      descriptor_(open()),
      status_(status_of(descriptor_)) {
  if (!S_ISREG(status_.st_mode)) refuse("it is not a regular file");
  if (folder_ && !can_stay_open(descriptor_)) descriptor_ = Descriptor();
}

Descriptor LocalFile::open() const {
  // Opening a pipe would otherwise wait for its writer.
  constexpr int kFlags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;
  Descriptor file(folder_ ? openat(folder_->number(), name_.c_str(), kFlags)
                          : ::open(path_.c_str(), kFlags));
  if (!file) fail_on_file("cannot open", path_);
  return file;
}

struct stat LocalFile::status_of(const Descriptor& file) const {
  struct stat status{};
  if (fstat(file.number(), &status) != 0) fail_on_file("cannot read", path_);
  return status;
}

void LocalFile::check_unchanged(const Descriptor& file) const {
  const struct stat now = status_of(file);
  // Once a file is closed, its replacement can get the same inode number and be given the same
  // `st_mtim`, so `st_ctim` is compared too.
  const bool is_same_file =
      descriptor_ || (now.st_ino == status_.st_ino && is_same(now.st_ctim, status_.st_ctim));
  if (!is_same_file || now.st_size != size() || !is_same(now.st_mtim, status_.st_mtim)) {
    refuse("it has been replaced or changed since its model was opened; open the model again");
  }
}

const Descriptor& LocalFile::descriptor(Descriptor& reopened) const {
  if (descriptor_) return descriptor_;
  reopened = open();
  check_unchanged(reopened);
  return reopened;
}

bool LocalFile::is_replaced() const {
  struct stat now{};
  return stat(path_.c_str(), &now) == 0 &&
         (now.st_dev != status_.st_dev || now.st_ino != status_.st_ino);
}

Pace LocalFile::pace() const { return disk_pace(); }

void LocalFile::read(std::int64_t offset, std::span<std::byte> out) const {
  Descriptor reopened;
  fill(descriptor(reopened), offset, out);
}

void LocalFile::read_direct(std::int64_t offset, std::span<std::byte> out, DiskGate& gate) const {
  Descriptor reopened;
  const Descriptor& file = descriptor(reopened);
  const std::int64_t wanted = std::min(std::ssize(out), size() - offset);
  std::int64_t done = 0;
  if (is_aligned_for_direct_io(offset, out)) {
    if (const Descriptor direct = reopen_for_direct_io(file, O_RDONLY)) {
      const std::scoped_lock turn(gate);
      done = std::clamp<std::int64_t>(pread(direct.number(), out.data(), out.size(), offset), 0,
                                      wanted);
    }
  }
  // This also reports any failure that was not just a refusal.
  fill(file, offset + done, out.subspan(done, wanted - done));
}

void LocalFile::fill(const Descriptor& file, std::int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(file.number(), out.data(), out.size(), offset);
    if (count == 0) refuse(concat("it was truncated while open, before byte ", offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_on_file("cannot read", path_);
    out = out.subspan(count);
    offset += count;
  }
  // Check after reading, to detect a write that happened during the read.
  if (folder_) check_unchanged(file);
}

std::shared_ptr<std::byte> LocalFile::map_pages(int protection, int flags) const {
  Descriptor reopened;
  void* pages = mmap(nullptr, size(), protection, flags, descriptor(reopened).number(), 0);
  if (pages == MAP_FAILED) return nullptr;
  return {static_cast<std::byte*>(pages),
          [nbytes = size()](std::byte* start) { munmap(start, nbytes); }};
}

std::vector<bool> LocalFile::find_cached(std::span<const ByteRange> ranges) const {
  std::vector<bool> cached(ranges.size(), true);
  const std::shared_ptr<std::byte> pages = map_pages(PROT_READ, MAP_SHARED);
  const std::int64_t page = sysconf(_SC_PAGESIZE);
  for (std::size_t i = 0; pages && i < ranges.size(); ++i) {
    // One page stands for the range. Its ends are the likeliest to have come with other reads.
    const std::int64_t middle = (ranges[i].begin + (ranges[i].size() / 2)) / page * page;
    unsigned char state = 0;
    cached[i] = mincore(pages.get() + middle, 1, &state) != 0 || (state & 1) != 0;
  }
  return cached;
}

Buffer LocalFile::map(bool copy_on_write) const {
  const std::shared_ptr<std::byte> pages =
      copy_on_write ? map_pages(PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE)
                    : map_pages(PROT_READ, MAP_SHARED);
  if (!pages) fail_on_file("cannot map", path_);
  const std::span bytes(pages.get(), size());
  return copy_on_write ? Buffer::wrap(bytes, pages) : Buffer::wrap(std::as_bytes(bytes), pages);
}

}  // namespace devferry::detail
