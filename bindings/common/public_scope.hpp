#pragma once

// Binds what users call. Bound functions take `nb::handle`, so that errors about an argument's
// value come from devferry's own checks. Errors about the number and names of the arguments come
// from `public_function.hpp`.

#include <string>
#include <type_traits>
#include <utility>

#include "bindings/common/public_function.hpp"
#include "bindings/common/python.hpp"

namespace devferry::python {

/// What the extra arguments of `def` say about a function.
struct Declaration {
  /// As in Python's `def`. A parameter of type `nb::args` is declared with a name such as "*axes".
  std::string parameters;
  const char* docstring = nullptr;

  template <class Extra>
  void add(const Extra& extra) {
    const char* separator = parameters.empty() ? "" : ", ";
    if constexpr (std::is_convertible_v<const Extra&, const char*>) {
      docstring = extra;
    } else if constexpr (std::is_same_v<Extra, nb::kw_only>) {
      parameters += concat(separator, '*');
    } else if constexpr (requires { extra.name_; }) {
      parameters += concat(separator, extra.name_);
      if constexpr (requires { extra.value; }) parameters += concat('=', printed(extra.value));
    }
  }
};

/// Wraps a module or class, so that each function defined through it behaves like a Python one.
template <class Scope>
class PublicScope {
 public:
  explicit PublicScope(Scope scope) : scope_(std::move(scope)) {}

  template <class Function, class... Extra>
  PublicScope& def(const char* name, Function function, const Extra&... extra) {
    scope_.def(name, function, extra...);
    return declare(name, std::is_same_v<Scope, nb::module_> ? "" : "self, /", extra...);
  }

  template <class Function, class... Extra>
  PublicScope& def_classmethod(const char* name, Function function, const Extra&... extra) {
    scope_.def_static(name, function, nb::arg("cls"), extra...);
    return declare(name, "cls, /", extra...);
  }

  template <class Getter>
  PublicScope& def_prop_ro(const char* name, Getter getter, const char* docstring) {
    scope_.def_prop_ro(name, getter, docstring);
    return *this;
  }

  /// A read-only attribute that gives way to a subclass instance's own attribute of that name. Use
  /// it to add an attribute to a class that programs have already subclassed.
  template <class Contents, class Value>
  PublicScope& def_prop_overridable(const char* name, Value (*getter)(const Contents&),
                                    const char* docstring) {
    const auto get = [name, getter](nb::pointer_and_handle<Contents> self) -> nb::object {
      if (!self.h.type().is(nb::type<Contents>())) {
        const nb::object own = nb::getattr(self.h, "__dict__", nb::dict());
        if (nb::borrow<nb::dict>(own).contains(name)) return own[name];
      }
      return nb::cast(getter(*self.p));
    };
    const auto set = [name](nb::handle self, nb::handle value) {
      if (!nb::hasattr(self, "__dict__")) {
        throw nb::attribute_error(concat("the attribute '", name, "' is read-only").c_str());
      }
      self.attr("__dict__")[name] = value;
    };
    scope_.def_prop_rw(name, get, set, nb::for_setter(nb::arg("value").none()), docstring);
    return *this;
  }

 private:
  template <class... Extra>
  PublicScope& declare(const char* name, const char* receiver, const Extra&... extra) {
    Declaration declaration{receiver};
    (declaration.add(extra), ...);
    publish(scope_, name, declaration.parameters, declaration.docstring);
    return *this;
  }

  Scope scope_;
};

}  // namespace devferry::python
