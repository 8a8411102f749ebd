#pragma once

// The folders that hold Python packages, in which wheels put vendors' libraries.

#include <string>
#include <vector>

namespace devferry::detail {

std::vector<std::string> package_roots();
void set_package_roots(std::vector<std::string> roots);

}  // namespace devferry::detail
