#pragma once

#include <cstdlib>
#include <string>

#include "support/text.hpp"

namespace devferry::detail {

/// Whether the environment `variable` lists the device `index`, or is "all". Such a device is used
/// as a discrete GPU would be, even if it shares the host's memory.
inline bool is_forced_discrete(const char* variable, int index) {
  const char* setting = std::getenv(variable);
  if (setting == nullptr) return false;
  const std::string listed = concat(',', setting, ',');
  return listed == ",all," || listed.find(concat(',', index, ',')) != std::string::npos;
}

}  // namespace devferry::detail
