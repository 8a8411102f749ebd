#pragma once

// A borrower's work on imported memory can outlast the import, while the bytes live on in their own
// library and are imported again. So such a loan has a record of its own: memory with the same
// addresses that owns nothing, and that lasts until the work has ended. Later uses of the bytes
// find it through `shared_ranges.hpp`.

#include <memory>

#include "runtime/memory.hpp"

namespace devferry::detail {

/// The record for the bytes of `imported`, which must have an address. It has its own sharers.
std::shared_ptr<Memory> loan_record_for(const Memory& imported);

}  // namespace devferry::detail
