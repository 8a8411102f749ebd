#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "array/explanation.hpp"
#include "array/fused_steps.hpp"
#include "array/prepared_copy.hpp"

namespace devferry::detail {

/// Copies of which none writes a byte that another reads or writes. Those that can be are fused
/// into a few steps, and all the commands for one device share one wait.
class CopyBatch {
 public:
  /// Only a batch that runs many times repays the building of kernels to fuse its copies.
  enum class Runs : std::uint8_t { Once, ManyTimes };

  CopyBatch(const std::vector<PreparedCopy>& copies, Runs runs);

  /// Thread-safe.
  void run(const std::optional<Queue>& queue) const;

  void explain(Explanation& explanation) const;

 private:
  struct Fused {
    std::unique_ptr<Step> step;
    Accesses operands;
    std::int64_t copies = 0;
    std::int64_t nbytes = 0;
    /// The copies, if the step needs host memory to stay pinned that its owner could unpin.
    std::vector<PreparedCopy> unless_pinned = {};
  };

  /// A fused step within the memory of `cpu`. If nothing else in the process is using host memory,
  /// it can run without the ordering of each operand, which would take longer than a small copy.
  struct Shortcut {
    Job job;
    Footprint hull;  ///< Covers all operands.
  };

  void add(std::unique_ptr<Step> step, Copies copies);
  void add_on_host(Copies copies);
  void add_through_staging(Copies copies);
  void add_downloads(const std::vector<const PreparedCopy*>& copies);
  void add_alone(Copies copies);

  std::vector<Fused> fused_;  ///< The host's comes first.
  std::optional<Shortcut> shortcut_;
  std::vector<PreparedCopy> alone_;
};

}  // namespace devferry::detail
