#pragma once

#include <memory>
#include <vector>

#include "runtime/backend.hpp"

namespace devferry::detail::cpu {

std::vector<std::shared_ptr<Context>> discover();

}  // namespace devferry::detail::cpu
