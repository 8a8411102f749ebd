#pragma once

#include "runtime/dlpack_rules.hpp"

namespace devferry::detail::opencl {

const DlpackRules& dlpack_rules();

}  // namespace devferry::detail::opencl
