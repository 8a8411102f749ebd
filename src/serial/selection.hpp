#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "serial/format/header.hpp"

namespace devferry::detail {

/// The names that `select=` asks for. A name stands for itself and all that lies below it, so
/// "layer1" includes "layer1.bias" but not "layer10".
class Selection {
 public:
  /// Without names, it includes everything.
  explicit Selection(const std::optional<std::vector<std::string>>& names);

  bool is_everything() const { return !names_; }
  bool includes(std::string_view name) const;

  /// Drops the other branches. Throws `std::invalid_argument` for names that match nothing.
  void prune(Contents& contents) const;

 private:
  std::optional<std::set<std::string, std::less<>>> names_;
};

}  // namespace devferry::detail
