#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "devferry/array.hpp"
#include "devferry/casting.hpp"
#include "devferry/queue.hpp"

namespace devferry {
namespace detail {
class CopyBatch;
}  // namespace detail

/// Copies that are checked and prepared once, and then run any number of times. Copies that do not
/// depend on each other are fused into one launch, transfer or pass of the host's threads. It is a
/// cheap, immutable handle that keeps the arrays alive, and any thread may use it.
class Plan {
 public:
  /// A destination and its source, on any devices.
  using Pair = std::pair<Array, Array>;

  /// Builds the kernels that the copies need, and copies nothing. Throws as `copy` does for a bad
  /// pair, with its position in the message.
  explicit Plan(const std::vector<Pair>& pairs, Casting casting = Casting::Equiv);

  /// Gives the result of calling `copy` on each pair in order. It blocks, or enqueues, as `copy`
  /// does.
  void run(const std::optional<Queue>& queue = std::nullopt) const;

  /// What `explain` says, for the whole plan.
  std::string explain() const;

 private:
  std::shared_ptr<const std::vector<detail::CopyBatch>> rounds_;
};

}  // namespace devferry
