#include "bindings/storage/options.hpp"

#include "bindings/common/arguments.hpp"
#include "bindings/common/numpy.hpp"
#include "bindings/storage/serial.hpp"

namespace devferry::python {

Progress to_progress(nb::handle callback) {
  if (!callback.is_none() && PyCallable_Check(callback.ptr()) == 0) {
    fail<TypeError>("progress must be a callable that takes (done, total), not ",
                    class_name(callback));
  }
  return [kept = Kept(callback)](std::int64_t done, std::int64_t total) {
    const GilHeld gil;
    if (PyErr_CheckSignals() < 0) throw nb::python_error();
    if (!kept.get().is_none()) kept.get()(done, total);
  };
}

std::optional<std::vector<std::string>> to_selection(nb::handle names) {
  if (names.is_none()) return std::nullopt;
  if (PyUnicode_Check(names.ptr())) return {{to_text(names, "select")}};
  if (!nb::hasattr(names, "__iter__")) {
    fail<TypeError>("select must be a dotted name or a list of them, not ", class_name(names));
  }
  std::vector<std::string> selection;
  for (const nb::handle name : names) selection.push_back(to_text(name, "a name in select"));
  return selection;
}

std::optional<DType> to_optional_dtype(nb::handle dtype) {
  return dtype.is_none() ? std::nullopt : std::optional(ElementType::parse(dtype).core);
}

std::optional<std::int64_t> to_shard_size(nb::handle nbytes) {
  return nbytes.is_none() ? std::nullopt : std::optional(to_integer(nbytes, "max_shard_size"));
}

void Warnings::issue(int stack_level) const {
  for (const std::string& text : texts_) warn_of_placement(text, stack_level);
}

}  // namespace devferry::python
