#pragma once

#include "runtime/dlpack_rules.hpp"

namespace devferry::detail::sycl {

const DlpackRules& dlpack_rules();

}  // namespace devferry::detail::sycl
