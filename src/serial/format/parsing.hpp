#pragma once

// What the parsers of headers and of shard indexes share.

#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "devferry/error.hpp"
#include "serial/format/json.hpp"
#include "serial/format/leaves.hpp"
#include "support/text.hpp"

namespace devferry::detail {

inline constexpr std::string_view kWhitespace = " \t\r\n";

/// Runs `work`, and starts any error with the name of the invalid part, which `describe` returns.
template <class Describe, class Work>
void within(const Describe& describe, const Work& work) {
  try {
    work();
  } catch (const FormatError& error) {
    fail<FormatError>(describe(), " is invalid: ", error.what());
  } catch (const std::invalid_argument& error) {
    fail<FormatError>(describe(), " is invalid: ", error.what());
  }
}

inline JsonDocument parse_document(std::string_view text, const char* what) {
  std::optional<JsonDocument> document;
  within([&] { return what; }, [&] { document.emplace(text, kMaxNesting); });
  return *std::move(document);
}

/// Counts an object's members. Throws if a key is repeated.
inline std::size_t count_distinct(Json object) {
  std::vector<std::string_view> names;
  object.for_each_member([&](std::string_view name, Json /*value*/) { names.push_back(name); });
  if (const auto repeat = find_repeat(names)) {
    fail<FormatError>("it lists ", in_quotes(*repeat), " twice");
  }
  return names.size();
}

}  // namespace devferry::detail
