#pragma once

// Matches a launch's arguments against a kernel's parameters.

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "devferry/kernel.hpp"
#include "kernel/signature.hpp"

namespace devferry::detail {

using Arguments = std::span<const Kernel::Argument>;

/// The cost of converting `arguments` to the types of `signature`: 0 for an exact match, higher for
/// larger conversions, and `nullopt` if they do not fit. Arrays are never converted, and a number
/// is never converted to a lower kind, such as a float to an integer. A number that is out of range
/// for its parameter costs more than any conversion.
std::optional<int> conversion_cost(const Signature& signature, Arguments arguments);

/// The signature that `arguments` fit exactly. `nesting` is as in `Signature`.
std::string signature_of(Arguments arguments, std::string_view nesting);

/// Encodes `number` as the type of `parameter`, which must accept that kind of number. Returns
/// `nullopt` if the value is out of range.
std::optional<std::array<std::byte, 16>> encode_number(const Kernel::Argument::Number& number,
                                                       const Parameter& parameter);

}  // namespace devferry::detail
