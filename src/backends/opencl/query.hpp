#pragma once

// Typed wrappers for the clGet...Info functions. `keys` are the arguments that come before the
// size.

#include <string>
#include <vector>

#include "backends/opencl/api.hpp"

namespace devferry::detail::opencl {

// NOLINTBEGIN(bugprone-sizeof-expression, bugprone-multi-level-implicit-pointer-conversion): many
// of the values are handles.

template <class Value, class Getter, class... Keys>
Value query(Getter getter, Keys... keys) {
  Value value{};
  check(getter(keys..., sizeof(Value), &value, nullptr), "an OpenCL query");
  return value;
}

template <class Value, class Getter, class... Keys>
std::vector<Value> query_list(Getter getter, Keys... keys) {
  Size bytes = 0;
  check(getter(keys..., 0, nullptr, &bytes), "an OpenCL query");
  std::vector<Value> values(bytes / sizeof(Value));
  if (bytes > 0) check(getter(keys..., bytes, values.data(), nullptr), "an OpenCL query");
  return values;
}

// NOLINTEND(bugprone-sizeof-expression, bugprone-multi-level-implicit-pointer-conversion)

template <class Getter, class... Keys>
std::string query_text(Getter getter, Keys... keys) {
  std::vector<char> text = query_list<char>(getter, keys...);
  text.push_back('\0');
  return text.data();
}

}  // namespace devferry::detail::opencl
