#pragma once

#include "layout/plan.hpp"
#include "runtime/access.hpp"

namespace devferry::detail {

/// Runs `Route::Host`, and blocks until it is complete.
void copy_on_host(const CopyPlan& plan, const Memory& dst, const Memory& src, Writing& writing);

}  // namespace devferry::detail
