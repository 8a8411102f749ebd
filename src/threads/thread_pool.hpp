#pragma once

#include <cstdint>
#include <filesystem>

#include "support/function_ref.hpp"

namespace devferry::detail {

/// The number of threads that share large jobs, including the caller. It is `DEVFERRY_NUM_THREADS`
/// if that is set. Otherwise it is the number of CPUs that the process may run on, limited by
/// `cpu_quota`. The value is computed on first use, and again in a forked child. Throws
/// `std::invalid_argument` if the variable is not a valid count.
int thread_count();

/// `thread_count` for a given value of `DEVFERRY_NUM_THREADS`, which may be null, and a given
/// `root` for `cpu_quota`.
int choose_thread_count(const char* setting, const std::filesystem::path& root = "/");

/// Calls `task` for each index below `count`, on the calling thread and any idle pool threads, and
/// returns when all the calls have ended. `task` must not throw. `parallel_for` may be called from
/// many threads at once, from inside a task, and after `fork`.
void parallel_for(std::int64_t count, FunctionRef<void(std::int64_t)> task);

}  // namespace devferry::detail
