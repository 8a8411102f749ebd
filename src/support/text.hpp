#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace devferry::detail {

inline void append(std::string& text, std::string_view piece) { text += piece; }
inline void append(std::string& text, char piece) { text += piece; }
void append(std::string& text, std::integral auto number) { text += std::to_string(number); }

/// Formats the numbers as a Python tuple.
inline void append(std::string& text, std::span<const std::int64_t> numbers) {
  text += '(';
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    if (i > 0) text += ", ";
    append(text, numbers[i]);
  }
  text += numbers.size() == 1 ? ",)" : ")";
}

/// Joins text, integers and shapes.
template <class... Pieces>
std::string concat(const Pieces&... pieces) {
  std::string text;
  (append(text, pieces), ...);
  return text;
}

/// Throws an `Exception` with the joined pieces. Kept out of line so that checks stay cheap.
template <class Exception, class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Pieces&... pieces) {
  throw Exception(concat(pieces...));
}

}  // namespace devferry::detail
