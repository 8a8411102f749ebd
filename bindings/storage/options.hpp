#pragma once

// The arguments and reports that the bindings of checkpoints share.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bindings/common/python.hpp"
#include "devferry/checkpoint.hpp"

namespace devferry::python {

/// Wraps `callback`, which may be `None`, and checks for Ctrl-C at each report.
Progress to_progress(nb::handle callback);

// For these, `None` gives nothing.
std::optional<std::vector<std::string>> to_selection(nb::handle names);
std::optional<DType> to_optional_dtype(nb::handle dtype);
std::optional<std::int64_t> to_shard_size(nb::handle nbytes);

/// Collects warnings while the GIL is released, and issues them once it is held again.
class Warnings {
 public:
  std::function<void(const std::string&)> collector() {
    return [this](const std::string& warning) { texts_.push_back(warning); };
  }

  void issue(int stack_level) const;

 private:
  std::vector<std::string> texts_;
};

}  // namespace devferry::python
