#include <string>

#include "bindings/common/arguments.hpp"
#include "bindings/common/public_scope.hpp"
#include "bindings/memory/array_parts.hpp"

namespace devferry::python {
namespace {

struct Flags {
  bool c_contiguous;
  bool f_contiguous;
  bool writeable;

  bool forc() const { return c_contiguous || f_contiguous; }
  friend bool operator==(const Flags&, const Flags&) = default;
};

Flags flags_of(const PyArray& array) {
  return {array.layout.is_contiguous(Order::C), array.layout.is_contiguous(Order::Fortran),
          !array.core_buffer().readonly()};
}

bool look_up(const Flags& self, nb::handle key) {
  const std::string name = PyUnicode_Check(key.ptr()) ? to_text(key, "a flag") : "";
  if (name == "C_CONTIGUOUS" || name == "C") return self.c_contiguous;
  if (name == "F_CONTIGUOUS" || name == "F") return self.f_contiguous;
  if (name == "FORC") return self.forc();
  if (name == "WRITEABLE" || name == "W") return self.writeable;
  throw nb::key_error(
      concat("the flags are C_CONTIGUOUS, F_CONTIGUOUS, FORC and WRITEABLE, not ", printed(key))
          .c_str());
}

nb::object compare(const Flags& self, nb::handle other) {
  const Flags* flags = instance<Flags>(other);
  return flags != nullptr ? nb::cast(self == *flags) : nb::not_implemented();
}

}  // namespace

void bind_flags(nb::module_& module, nb::class_<PyArray>& type) {
  nb::class_<Flags> flags(module, "Flags",
                          "Facts about an array's memory, as attributes or by upper-case keys.");
  PublicScope(flags)
      .def_prop_ro(
          "c_contiguous", [](const Flags& self) { return self.c_contiguous; },
          "Whether the elements lie in C order, without gaps.")
      .def_prop_ro(
          "f_contiguous", [](const Flags& self) { return self.f_contiguous; },
          "Whether the elements lie in Fortran order, without gaps.")
      .def_prop_ro(
          "forc", [](const Flags& self) { return self.forc(); },
          "Whether it is contiguous in either order.")
      .def_prop_ro(
          "writeable", [](const Flags& self) { return self.writeable; },
          "False if the buffer is read-only.")
      .def("__getitem__", look_up, required("key"))
      .def("__eq__", compare, required("other"))
      .def("__repr__", [](const Flags& self) {
        return nb::str("Flags(c_contiguous={}, f_contiguous={}, writeable={})")
            .format(self.c_contiguous, self.f_contiguous, self.writeable);
      });
  flags.attr("__hash__") = nb::none();
  PublicScope(type).def_prop_overridable(
      "flags", flags_of, "Has `c_contiguous`, `f_contiguous`, `forc` and `writeable`.");
}

}  // namespace devferry::python
