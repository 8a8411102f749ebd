#pragma once

// Bound functions take `nb::handle`, so that argument errors come from devferry's own checks. By
// default nanobind would then describe every parameter as `object | None`, in help() and in its
// message for a wrong call. The helpers here give it a plain signature instead.

#include <string>
#include <type_traits>
#include <utility>

#include "bindings/common/python.hpp"

namespace devferry::python {

/// Appends to `list` the parameter that an extra argument of `def` declares, if it declares one.
template <class Extra>
void append_parameter(std::string& list, const Extra& extra) {
  const char* separator = list.empty() ? "" : ", ";
  if constexpr (std::is_same_v<Extra, nb::kw_only>) {
    list += concat(separator, '*');
  } else if constexpr (requires { extra.name_; }) {
    list += concat(separator, extra.name_);
    if constexpr (requires { extra.value; }) list += concat('=', printed(extra.value));
  }
}

/// The text for `nb::sig`: names and defaults, as a Python function would show them.
template <class... Extra>
std::string plain_signature(const char* name, const char* receiver, const Extra&... extra) {
  std::string parameters = receiver;
  (append_parameter(parameters, extra), ...);
  return concat("def ", name, '(', parameters, ')');
}

/// Wraps a module or class, so that `def` gives each function its plain signature.
template <class Scope>
class PublicScope {
 public:
  explicit PublicScope(Scope scope) : scope_(std::move(scope)) {}

  template <class Function, class... Extra>
  PublicScope& def(const char* name, Function function, const Extra&... extra) {
    const char* self = std::is_same_v<Scope, nb::module_> ? "" : "self";
    scope_.def(name, function, extra..., nb::sig(plain_signature(name, self, extra...).c_str()));
    return *this;
  }

  template <class Getter>
  PublicScope& def_prop_ro(const char* name, Getter getter, const char* docstring) {
    scope_.def_prop_ro(name, getter, docstring);
    return *this;
  }

 private:
  Scope scope_;
};

}  // namespace devferry::python
