#pragma once

#include <cstdint>
#include <filesystem>

#include "support/function_ref.hpp"

namespace devferry::detail {

/// How many threads share large work, the caller included: `DEVFERRY_NUM_THREADS` if it is set,
/// else the number of CPUs that the process may run on, or its `cpu_quota` if that is less. It is
/// fixed on first use, and again in a forked child. Throws `std::invalid_argument` if the variable
/// is not a sensible count.
int thread_count();

/// `thread_count` for a given value of `DEVFERRY_NUM_THREADS`, which may be null, and a given
/// `root` for `cpu_quota`.
int choose_thread_count(const char* setting, const std::filesystem::path& root = "/");

/// Calls `task` for each index below `count`, on the calling thread and any idle ones of the pool,
/// and returns when all have ended. `task` must not throw. It may be called from many threads at
/// once, from inside a task, and after `fork`.
void parallel_for(std::int64_t count, FunctionRef<void(std::int64_t)> task);

}  // namespace devferry::detail
