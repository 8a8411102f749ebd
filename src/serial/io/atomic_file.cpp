#include "serial/io/atomic_file.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <optional>
#include <stdexcept>
#include <utility>

#include "serial/format/leaves.hpp"
#include "serial/io/executor.hpp"
#include "serial/io/local_file.hpp"
#include "support/arithmetic.hpp"
#include "support/crc32c.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxLinks = 40;
constexpr mode_t kPermissions = 07777;
constexpr std::string_view kTemporaryPrefix = ".devferry-";
constexpr std::string_view kTemporarySuffix = ".tmp";

/// Saves of at least this size also look for stale temporary files. Listing the folder costs little
/// compared with writing this much.
constexpr std::int64_t kMinBytesToSweep = 16 * kMiB;
/// A lock held by another host may not be visible here, so a temporary file counts as stale only if
/// it has also been unmodified for this long.
constexpr std::int64_t kStaleSeconds = 86'400;

bool is_in_proc(const fs::path& file) {
  struct statfs system{};
  return fstatfs(open_folder_of(file).number(), &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
}

/// Resolves symbolic links, including a link to a file that does not exist yet. Returns `nullopt`
/// if any link is in /proc, where a link refers to an open file and its text is only a description.
std::optional<fs::path> follow_links(fs::path path) {
  std::error_code no_link;
  for (int i = 0; i < kMaxLinks; ++i) {
    const fs::path target = fs::read_symlink(path, no_link);
    if (no_link) break;
    if (is_in_proc(path)) return std::nullopt;
    path = path.parent_path() / target;
  }
  return path;
}

/// The name includes a hash of the host name, because on some network file systems a lock is
/// visible only on the host that took it.
std::string temporary_name(int slot) {
  utsname host{};
  uname(&host);
  return concat(kTemporaryPrefix, crc32c(std::string_view(host.nodename)), '-', slot,
                kTemporarySuffix);
}

/// Whether `temporary_name` could return `name`, on any host.
bool is_temporary_name(std::string_view name) {
  if (!name.starts_with(kTemporaryPrefix) || !name.ends_with(kTemporarySuffix)) return false;
  name.remove_prefix(kTemporaryPrefix.size());
  name.remove_suffix(kTemporarySuffix.size());
  return name.find_first_not_of("0123456789-") == std::string_view::npos;
}

/// On a file system without locks this always fails, so no file there is ever considered abandoned.
bool try_lock(const Descriptor& file) { return flock(file.number(), LOCK_EX | LOCK_NB) == 0; }

bool is_name_of(const Descriptor& folder, const char* name, const Descriptor& file) {
  struct stat named{};
  struct stat opened{};
  return fstatat(folder.number(), name, &named, AT_SYMLINK_NOFOLLOW) == 0 &&
         fstat(file.number(), &opened) == 0 && S_ISREG(named.st_mode) &&
         named.st_dev == opened.st_dev && named.st_ino == opened.st_ino;
}

bool remove_if_abandoned(const Descriptor& folder, const char* name) {
  constexpr int kFlags = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK;
  // NFS can lock only a file that is open for writing, which the file's mode may forbid.
  Descriptor other(openat(folder.number(), name, O_WRONLY | kFlags));
  if (!other) other = Descriptor(openat(folder.number(), name, O_RDONLY | kFlags));
  return other && try_lock(other) && is_name_of(folder, name, other) &&
         unlinkat(folder.number(), name, 0) == 0;
}

}  // namespace

void remove_if_abandoned(const fs::path& file) {
  const std::string name = file.filename();
  if (is_temporary_name(name)) remove_if_abandoned(open_folder_of(file), name.c_str());
}

AtomicFile::AtomicFile(const fs::path& path, std::int64_t nbytes, const Options& options)
    : path_(path), nbytes_(nbytes), is_durable_(options.durable) {
  check_path(path);
  struct stat old{};
  bool replaces = stat(path.c_str(), &old) == 0;
  if (!replaces && (errno != ENOENT || !path.has_filename())) fail_with_errno();
  if (replaces && S_ISDIR(old.st_mode)) {
    errno = EISDIR;
    fail_with_errno();
  }
  if (replaces && !S_ISREG(old.st_mode)) {
    fail<std::invalid_argument>(in_quotes(path.native()), " exists and is not a regular file");
  }
  replaces = replaces || stat(options.predecessor.c_str(), &old) == 0;

  const std::optional<fs::path> target = options.follows_links ? follow_links(path) : path;
  try {
    if (!target) {
      open_in_place();
      prepare_for_data();
      return;
    }
    final_name_ = target->filename();
    folder_ = open_folder_of(*target);
    if (!folder_) fail_with_errno();
    mode_ = replaces ? old.st_mode & kPermissions : 0666;
    create(options.try_unnamed);
    if (!temporary_name_.empty() && nbytes >= kMinBytesToSweep) {
      remove_stale("." / target->parent_path());
    }
    if (replaces) {
      // Only root may change a file's owner, but other users can often preserve its group.
      if (fchown(file_.number(), old.st_uid, old.st_gid) != 0) {
        [[maybe_unused]] const int kept = fchown(file_.number(), -1, old.st_gid);
      }
      // Restore the mode bits that the umask cleared at creation. Some file systems have no modes
      // at all.
      if (fchmod(file_.number(), mode_) != 0 && errno != EPERM && errno != ENOTSUP) {
        fail_with_errno();
      }
    }
    prepare_for_data();
  } catch (...) {
    discard();
    throw;
  }
}

AtomicFile::~AtomicFile() { discard(); }

void AtomicFile::open_in_place() {
  file_ = Descriptor(::open(path_.c_str(), O_WRONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY));
  struct stat status{};
  if (!file_ || fstat(file_.number(), &status) != 0) fail_with_errno();
  if (status.st_size != 0) {
    fail<std::invalid_argument>(in_quotes(path_.native()), " stands for an open file that is not ",
                                "empty, which a failed save would destroy; truncate it first, or ",
                                "save to the file's own name");
  }
  is_in_place_ = true;
}

void AtomicFile::prepare_for_data() {
  if (fallocate(file_.number(), 0, 0, nbytes_) != 0 &&
      (errno == ENOSPC || errno == EDQUOT || errno == EFBIG)) {
    fail_with_errno();
  }
  if (is_durable_ && nbytes_ >= kMinDirectBytes) direct_ = reopen_for_direct_io(file_, O_WRONLY);
}

void AtomicFile::create(bool try_unnamed) {
  // An unnamed file can be given a name only through /proc.
  if (try_unnamed && access("/proc/self/fd", X_OK) == 0) {
    file_ = Descriptor(openat(folder_.number(), ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, mode_));
    if (file_) {
      try_lock(file_);
      return;
    }
  }
  claim_name([&](const char* name) {
    file_ =
        Descriptor(openat(folder_.number(), name, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode_));
    if (!file_) return false;
    // Until the file is locked, another save may consider it abandoned and remove it.
    const bool lost =
        (!try_lock(file_) && errno == EWOULDBLOCK) || !is_name_of(folder_, name, file_);
    errno = EEXIST;
    return !lost;
  });
}

void AtomicFile::claim_name(FunctionRef<bool(const char*)> try_name) {
  for (int slot = 0;;) {
    std::string name = temporary_name(slot);
    if (try_name(name.c_str())) {
      temporary_name_ = std::move(name);
      return;
    }
    if (errno != EEXIST) fail_with_errno();
    if (!remove_if_abandoned(folder_, name.c_str())) ++slot;
  }
}

void AtomicFile::remove_stale(const fs::path& folder) const {
  // Take the current time from the new file, because the file server's clock may differ from this
  // host's.
  struct stat fresh{};
  if (fstat(file_.number(), &fresh) != 0) return;
  std::error_code unlisted;
  for (fs::directory_iterator entry(folder, unlisted), end; entry != end;
       entry.increment(unlisted)) {
    const std::string name = entry->path().filename();
    struct stat other{};
    if (is_temporary_name(name) &&
        fstatat(folder_.number(), name.c_str(), &other, AT_SYMLINK_NOFOLLOW) == 0 &&
        S_ISREG(other.st_mode) && other.st_mtime < fresh.st_mtime - kStaleSeconds) {
      remove_if_abandoned(folder_, name.c_str());
    }
  }
}

Pace AtomicFile::pace() const {
  if (direct_) return disk_pace();
  // With smaller parts, even a few megabytes keep several threads busy.
  return {nbytes_ < kMinDirectBytes ? kChunkBytes / 4 : kChunkBytes, depth_for_cores()};
}

std::int64_t AtomicFile::alignment() const { return kDirectAlignment; }

void AtomicFile::write(std::int64_t offset, std::span<const std::byte> bytes) {
  const auto advance = [&](ssize_t count) {
    bytes = bytes.subspan(std::max<ssize_t>(count, 0));
    offset += std::max<ssize_t>(count, 0);
  };
  const std::span pages = bytes.first(bytes.size() / kDirectAlignment * kDirectAlignment);
  if (direct_ && is_aligned_for_direct_io(offset, pages)) {
    const std::scoped_lock turn(gate_);
    advance(pwrite(direct_.number(), pages.data(), pages.size(), offset));
  }
  // The ordinary writes also report any failure of the direct one that was not just a refusal.
  while (!bytes.empty()) {
    const ssize_t count = pwrite(file_.number(), bytes.data(), bytes.size(), offset);
    if (count < 0 && errno != EINTR) fail_with_errno();
    // Start writing back now, so that `flush` has less to wait for.
    if (is_durable_ && count > 0) {
      sync_file_range(file_.number(), offset, count, SYNC_FILE_RANGE_WRITE);
    }
    advance(count);
  }
}

void AtomicFile::flush() {
  if (is_durable_ && fsync(file_.number()) != 0) fail_with_errno();
}

void AtomicFile::commit() {
  // A network file system may report a failed write only when a descriptor is closed.
  const int duplicate = fcntl(file_.number(), F_DUPFD_CLOEXEC, 0);
  if (duplicate < 0 || (close(duplicate) != 0 && errno != EINTR)) fail_with_errno();
  if (std::exchange(is_in_place_, false)) return;
  if (temporary_name_.empty()) {
    const std::string proc_path = concat("/proc/self/fd/", file_.number());
    claim_name([&](const char* name) {
      return linkat(AT_FDCWD, proc_path.c_str(), folder_.number(), name, AT_SYMLINK_FOLLOW) == 0;
    });
  }
  if (!is_name_of(folder_, temporary_name_.c_str(), file_)) {
    errno = ESTALE;
    fail_with_errno();
  }
  const int folder = folder_.number();
  if (renameat(folder, temporary_name_.c_str(), folder, final_name_.c_str()) != 0) {
    fail_with_errno();
  }
  temporary_name_.clear();
  // Unlock explicitly, because a child forked meanwhile would keep the lock.
  flock(file_.number(), LOCK_UN);
  if (is_durable_ && !sync_folder(folder_, ".")) fail_with_errno();
}

void AtomicFile::discard() noexcept {
  if (is_in_place_) {
    [[maybe_unused]] const int emptied = ftruncate(file_.number(), 0);
  }
  if (!temporary_name_.empty() && is_name_of(folder_, temporary_name_.c_str(), file_)) {
    unlinkat(folder_.number(), temporary_name_.c_str(), 0);
  }
}

void AtomicFile::fail_with_errno() const { fail_on_file("cannot save", path_); }

}  // namespace devferry::detail
