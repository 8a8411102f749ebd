#pragma once

// Python's string literals, over UTF-8. A lone surrogate, which a Python string may hold, is the
// three bytes that the "surrogatepass" error handler gives.

#include <optional>
#include <string>
#include <string_view>

namespace devferry::detail {

/// Quotes `text` as `repr` does, except that it leaves all characters above U+00FF unescaped. Which
/// of those `repr` escapes depends on Python's version.
std::string python_literal(std::string_view text);

/// Removes a literal that `repr` could have written from the front of `text`, and returns its
/// value. If `text` does not start with one, returns nothing and leaves `text` as it was.
std::optional<std::string> take_python_literal(std::string_view& text);

}  // namespace devferry::detail
