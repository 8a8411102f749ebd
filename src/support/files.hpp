#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace devferry::detail {

/// Owns a file descriptor, and closes it when destroyed.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int number() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// The contents of the file, or nullopt if it cannot be read.
std::optional<std::string> read_file(const std::filesystem::path& path);

/// Writes all of `bytes` to an open file. False, with `errno` set, if that fails.
bool write_all(int descriptor, std::string_view bytes);

}  // namespace devferry::detail
