#include "serial/io/file.hpp"

#include <fcntl.h>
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

InputFile::InputFile(std::filesystem::path path) : InputFile(std::move(path), nullptr, {}) {}

InputFile::InputFile(std::filesystem::path path, std::shared_ptr<const Descriptor> folder,
                     std::string name)
    : path_(std::move(path)),
      folder_(std::move(folder)),
      name_(std::move(name)),
      descriptor_(open()),
      status_(status_of(descriptor_)) {
  if (!S_ISREG(status_.st_mode)) refuse("it is not a regular file");
  if (folder_ && !can_stay_open(descriptor_)) descriptor_ = Descriptor();
}

Descriptor InputFile::open() const {
  // Opening a pipe would otherwise wait for its writer.
  constexpr int kFlags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;
  Descriptor file(folder_ ? openat(folder_->number(), name_.c_str(), kFlags)
                          : ::open(path_.c_str(), kFlags));
  if (!file) fail_on_file("cannot open", path_);
  return file;
}

struct stat InputFile::status_of(const Descriptor& file) const {
  struct stat status{};
  if (fstat(file.number(), &status) != 0) fail_on_file("cannot read", path_);
  return status;
}

void InputFile::check_unchanged(const Descriptor& file) const {
  const struct stat now = status_of(file);
  // Once a file is closed, its replacement can get the same inode number and be given the same
  // `st_mtim`, so `st_ctim` is compared too.
  const bool is_same_file =
      descriptor_ || (now.st_ino == status_.st_ino && is_same(now.st_ctim, status_.st_ctim));
  if (!is_same_file || now.st_size != size() || !is_same(now.st_mtim, status_.st_mtim)) {
    refuse("it has been replaced or changed since its model was opened; open the model again");
  }
}

void InputFile::read(std::int64_t offset, std::span<std::byte> out) const {
  read(offset, out, std::ssize(out), [](std::int64_t, std::span<const std::byte>) {});
}

void InputFile::read(std::int64_t offset, std::span<std::byte> out, std::int64_t step,
                     Step after_step) const {
  const Descriptor reopened = descriptor_ ? Descriptor() : open();
  const Descriptor& file = descriptor_ ? descriptor_ : reopened;
  if (reopened) check_unchanged(file);
  for (std::int64_t done = 0; done < std::ssize(out); done += step) {
    const std::span part = out.subspan(done, std::min(step, std::ssize(out) - done));
    fill(file, offset + done, part);
    after_step(done, part);
  }
  // Check after reading, to detect a write that happened during the read.
  if (folder_) check_unchanged(file);
}

void InputFile::fill(const Descriptor& file, std::int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(file.number(), out.data(), out.size(), offset);
    if (count == 0) refuse(concat("it was truncated while open, before byte ", offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_on_file("cannot read", path_);
    out = out.subspan(count);
    offset += count;
  }
}

std::string InputFile::read_start(std::int64_t nbytes) const {
  std::string bytes(std::min(nbytes, size()), '\0');
  read(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void InputFile::refuse(std::string_view reason) const {
  fail<FormatError>("cannot read ", in_quotes(path_.native()), ": ", reason);
}

}  // namespace devferry::detail
