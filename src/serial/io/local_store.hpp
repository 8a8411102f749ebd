#pragma once

#include "devferry/store.hpp"

namespace devferry::detail {

/// This machine's file system. It has no state, so all threads share it.
Store& local_store();

}  // namespace devferry::detail
