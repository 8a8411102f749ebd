#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "layout/plan.hpp"

namespace devferry::detail {

/// Independent copies within host memory, which share one pass of the thread pool.
class HostBatch {
 public:
  /// A null `dst` or `src` stands for the staging memory that `run` is given.
  void add(const CopyPlan& plan, std::byte* dst, const std::byte* src);

  bool empty() const { return small_.empty() && large_.empty(); }

  /// The number of threads that share the small copies.
  std::int64_t threads() const;

  /// Thread-safe.
  void run(std::byte* staging = nullptr) const;

 private:
  /// Much smaller than a plan, which would take as long to read as a short run takes to copy.
  struct Copy {
    std::uintptr_t dst = 0;
    std::uintptr_t src = 0;
    std::uint32_t plan = 0;    ///< An index into `plans_`, unless `nbytes` is set.
    std::uint16_t nbytes = 0;  ///< The length of a copy that is one short `memcpy`.
    bool writes_staging = false;
    bool reads_staging = false;
  };

  using Copier = void (*)(const CopyPlan&, std::byte*, const std::byte*);

  /// `linear` does the copy if it is one run, too long for `Copy::nbytes`.
  void run(const Copy& copy, std::byte* staging, Copier linear) const;

  std::vector<CopyPlan> plans_;
  std::vector<Copy> small_;
  /// Copies that can keep all threads busy by themselves.
  std::vector<Copy> large_;
  /// Where each task but the last ends in `small_`.
  std::vector<std::size_t> task_ends_;
  std::int64_t total_cost_ = 0;  ///< Of those tasks.
  std::int64_t last_task_cost_ = 0;
  /// Of the linear copies that do not go through staging. If those together outgrow the cache, each
  /// bypasses it, as one copy of that size would.
  std::int64_t linear_bytes_ = 0;
};

}  // namespace devferry::detail
