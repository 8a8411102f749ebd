#pragma once

// Converts Python arguments to the core's types. `what` names the argument in errors.

#include <cstdint>
#include <optional>
#include <string>

#include "bindings/common/python.hpp"
#include "devferry/casting.hpp"
#include "devferry/layout.hpp"
#include "devferry/placement.hpp"

namespace devferry::python {

std::int64_t to_integer(nb::handle value, const char* what);

/// A byte count. Beyond 64 bits it throws `OutOfMemoryError`, as any other oversized request does.
std::int64_t to_size(nb::handle value, const char* what);

/// The address of `nbytes` bytes. `None` is accepted if `nbytes` is 0.
void* to_pointer(nb::handle value, std::int64_t nbytes);

/// `None` gives nothing.
std::optional<bool> to_optional_bool(nb::handle value);

std::string to_text(nb::handle value, const char* what);

/// An integer, or a sequence of them.
Dims to_dims(nb::handle value, const char* what);
nb::tuple to_tuple(const Dims& dims);

/// "C" or "F", or with `allow_keep` also "K".
Order to_order(nb::handle value, bool allow_keep);

/// The same, or "A" for the order of `layout`.
Order to_order(nb::handle value, bool allow_keep, const Layout& layout);

/// One of NumPy's five names, such as "same_kind".
Casting to_casting(nb::handle value);

/// A `Device` or its spec. `None` gives nothing.
std::optional<Device> to_device_argument(nb::handle value);

/// A `Device` or its spec. `None` is an error.
Device to_required_device(nb::handle value);

std::optional<Queue> to_queue(nb::handle value);

/// Like `to_queue`, but 0 also gives nothing, as Numba's default stream.
std::optional<Queue> to_stream(nb::handle value);

/// The placement keywords, falling back on those of `using`.
Placement to_placement(nb::handle device, nb::handle queue, nb::handle allocator, nb::handle kind);

/// The placement that the enclosing `using` blocks have set.
Placement ambient_placement();

/// An argument that may be any object, `None` included, so that errors come from devferry's own
/// checks.
inline auto required(const char* name) { return nb::arg(name).none(); }
inline auto optional(const char* name) { return nb::arg(name) = nb::none(); }

/// The keyword `casting="equiv"`, for `to_casting`.
inline auto casting_keyword() {
  return required("casting") = checked(PyUnicode_InternFromString("equiv"));
}

#define DEVFERRY_PLACEMENT_PARAMETERS \
  nb::handle device, nb::handle queue, nb::handle allocator, nb::handle kind
#define DEVFERRY_PLACEMENT_KEYWORDS \
  optional("device"), optional("queue"), optional("allocator"), optional("kind")

}  // namespace devferry::python
