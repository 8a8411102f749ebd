#pragma once

// Which arguments fit which parameters.

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>

#include "devferry/kernel.hpp"
#include "kernel/signature.hpp"

namespace devferry::detail {

using Arguments = std::span<const Kernel::Argument>;

/// 0 if the arguments have exactly the parameters' types, more the further they must be converted,
/// and nothing if they do not fit. Arrays are never converted, and no number loses its kind.
/// A number that is out of range for its parameter costs more than any conversion.
std::optional<int> mismatch(const Signature& signature, Arguments arguments);

/// The signature that `arguments` fit exactly.
std::string signature_of(Arguments arguments);

/// The bytes of `number` as the type of `parameter`, which it fits. Nothing if it is out of range.
std::optional<std::array<std::byte, 16>> encode_number(const Kernel::Argument::Number& number,
                                                       const Parameter& parameter);

}  // namespace devferry::detail
