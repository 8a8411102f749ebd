#pragma once

// Python values to the core's. `what` names the argument in errors.

#include <cstdint>
#include <optional>
#include <string>

#include "bindings/common/python.hpp"
#include "devferry/layout.hpp"
#include "devferry/placement.hpp"

namespace devferry::python {

std::int64_t to_integer(nb::handle value, const char* what);

/// A byte count. One too large for 64 bits is an `OutOfMemoryError`, like any other too large one.
std::int64_t to_size(nb::handle value, const char* what);

/// The address of `nbytes`. `None` will do for none.
void* to_pointer(nb::handle value, std::int64_t nbytes);

/// `None` gives nothing.
std::optional<bool> to_optional_bool(nb::handle value);

std::string to_text(nb::handle value, const char* what);

/// An integer, or a sequence of them.
Dims to_dims(nb::handle value, const char* what);
nb::tuple to_tuple(const Dims& dims);

/// "C" or "F", or with `allow_keep` also "K".
Order to_order(nb::handle value, bool allow_keep);

/// A `Device` or its spec. `None` gives nothing.
std::optional<Device> to_device_argument(nb::handle value);

/// The same where `None` will not do.
Device to_required_device(nb::handle value);

std::optional<Queue> to_queue(nb::handle value);

/// The placement keywords, falling back on those of `using`.
Placement to_placement(nb::handle device, nb::handle queue, nb::handle allocator, nb::handle kind);

/// Only what `using` has set.
Placement ambient_placement();

/// An argument that may be any object, `None` included, so that our own checks word the error.
inline auto required(const char* name) { return nb::arg(name).none(); }
inline auto optional(const char* name) { return nb::arg(name) = nb::none(); }

#define DEVFERRY_PLACEMENT_PARAMETERS \
  nb::handle device, nb::handle queue, nb::handle allocator, nb::handle kind
#define DEVFERRY_PLACEMENT_KEYWORDS \
  optional("device"), optional("queue"), optional("allocator"), optional("kind")

}  // namespace devferry::python
