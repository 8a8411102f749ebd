#pragma once

#include "runtime/dlpack_rules.hpp"

namespace devferry::detail::cuda {

const DlpackRules& dlpack_rules();

}  // namespace devferry::detail::cuda
