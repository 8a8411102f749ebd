#include "kernel/disk_cache.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "support/crc32c.hpp"
#include "support/files.hpp"
#include "support/text.hpp"

namespace devferry::detail::disk_cache {
namespace {

namespace fs = std::filesystem;

std::optional<fs::path> from_environment(const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return fs::path(value);
}

std::optional<fs::path> folder() {
  std::optional<fs::path> root = from_environment("DEVFERRY_CACHE_DIR");
  if (!root) {
    if (const auto cache = from_environment("XDG_CACHE_HOME")) {
      root = *cache / "devferry";
    } else if (const auto home = from_environment("HOME")) {
      root = *home / ".cache" / "devferry";
    } else {
      return std::nullopt;
    }
  }
  // Each user gets a separate folder, because several users may share the root.
  return *root / concat("kernels-", geteuid());
}

/// Whether only the current user can write to `path`. Cached binaries are executed, so no other
/// user may be able to add or change one.
bool is_private(const fs::path& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 && !S_ISLNK(status.st_mode) &&
         status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

/// The first line of a cache entry. It includes the key, so that a renamed file is rejected.
std::string header(const std::string& key, std::string_view binary) {
  return concat("devferry binary 1 ", key, ' ', binary.size(), ' ', crc32c(binary), '\n');
}

}  // namespace

std::optional<std::string> find(const std::string& key) {
  const std::optional<fs::path> where = folder();
  if (!where || !is_private(*where) || !is_private(*where / key)) return std::nullopt;
  const std::optional<std::string> entry = read_file(*where / key);
  if (!entry) return std::nullopt;
  std::string binary = entry->substr(entry->find('\n') + 1);
  if (!entry->starts_with(header(key, binary))) return std::nullopt;
  return binary;
}

void store(const std::string& key, std::string_view binary) {
  const std::optional<fs::path> where = folder();
  if (!where) return;
  std::error_code ignored;
  fs::create_directories(where->parent_path().parent_path(), ignored);
  mkdir(where->parent_path().c_str(), S_IRWXU);
  mkdir(where->c_str(), S_IRWXU);
  if (!is_private(*where)) return;

  std::string temporary = *where / ".partial-XXXXXX";
  const int file = mkostemp(temporary.data(), O_CLOEXEC);
  if (file < 0) return;
  const bool written = write_all(file, header(key, binary)) && write_all(file, binary);
  if (close(file) != 0 || !written || rename(temporary.c_str(), (*where / key).c_str()) != 0) {
    unlink(temporary.c_str());
  }
}

}  // namespace devferry::detail::disk_cache
