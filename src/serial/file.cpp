#include "serial/file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "devferry/error.hpp"
#include "serial/leaves.hpp"
#include "support/text.hpp"

namespace devferry::detail {

void fail_on_file(const char* action, const std::filesystem::path& path) {
  const std::error_code code(errno, std::generic_category());
  throw std::filesystem::filesystem_error(action, path, code);
}

void check_path(const std::filesystem::path& path) {
  if (path.native().find('\0') != std::string::npos) {
    fail<std::invalid_argument>("the path ", in_quotes(path.native()), " has a null byte");
  }
}

InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)),
      // Opening a pipe would otherwise wait for its writer.
      descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)) {
  struct stat status{};
  if (!descriptor_ || fstat(descriptor_.number(), &status) != 0) fail_on_file("cannot open", path_);
  if (!S_ISREG(status.st_mode)) refuse("it is not a regular file");
  size_ = status.st_size;
}

void InputFile::read(std::int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_.number(), out.data(), out.size(), offset);
    if (count == 0) refuse(concat("it was truncated while open, before byte ", offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_on_file("cannot read", path_);
    out = out.subspan(count);
    offset += count;
  }
}

std::string InputFile::read_start(std::int64_t nbytes) const {
  std::string bytes(std::min(nbytes, size_), '\0');
  read(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void InputFile::refuse(std::string_view reason) const {
  fail<FormatError>("cannot read ", in_quotes(path_.native()), ": ", reason);
}

}  // namespace devferry::detail
