#pragma once

// A plain binary encoding. A number is 64-bit little-endian, and a string is its length followed by
// its bytes.

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "devferry/error.hpp"
#include "support/text.hpp"

namespace devferry::detail {

inline void put_number(std::string& bytes, std::uint64_t number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

inline void put_string(std::string& bytes, std::string_view text) {
  put_number(bytes, text.size());
  bytes += text;
}

/// Its errors are `FormatError`s that name `subject`, such as "a stored kernel".
class FieldReader {
 public:
  FieldReader(std::string_view bytes, std::string_view subject) : rest_(bytes), subject_(subject) {}

  std::string_view take(std::uint64_t count) {
    if (count > rest_.size()) fail<FormatError>(subject_, " is truncated or damaged");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::uint64_t number() {
    std::uint64_t value = 0;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::int64_t integer() { return static_cast<std::int64_t>(number()); }
  std::string string() { return std::string(take(number())); }

  void expect_end() const {
    if (!rest_.empty()) fail<FormatError>(subject_, " has ", rest_.size(), " bytes too many");
  }

 private:
  std::string_view rest_;
  std::string_view subject_;
};

}  // namespace devferry::detail
