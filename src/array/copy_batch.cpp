#include "array/copy_batch.hpp"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "array/kernel_batch.hpp"
#include "array/route.hpp"
#include "runtime/ordering.hpp"
#include "runtime/shared_ranges.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

/// For a larger copy, the best kernel or route matters more than the fixed cost of a call.
constexpr std::int64_t kMaxFusedByKernel = kMiB;
/// The same for a copy that could cross a link in one transfer, without being staged.
constexpr std::int64_t kMaxFusedTransfer = 256 * kKiB;

enum class Fusion : std::uint8_t {
  OnHost,
  InKernel,
  InKernelWhilePinned,  ///< One side is host memory that another library or device has pinned.
  ThroughStaging,
  AsDownloads,
  None,
};

/// Copies with equal groups are fused. A device is null where the fusion does not depend on it.
struct Group {
  Fusion fusion = Fusion::None;
  const Device* dst = nullptr;
  const Device* src = nullptr;

  auto key() const {
    const auto state = [](const Device* device) {
      return reinterpret_cast<std::uintptr_t>(device != nullptr ? &device->state() : nullptr);
    };
    return std::tuple(fusion, state(dst), state(src));
  }
  friend bool operator<(const Group& a, const Group& b) { return a.key() < b.key(); }
};

const Device* device_of(const Memory& memory) {
  return is_on_host(memory) ? nullptr : &memory.device;
}

/// For a copy between a device and the host: whether the device's kernels can use the host's memory
/// directly, with no more bytes crossing the link than would otherwise.
bool reaches_across(const PreparedCopy& copy) {
  const CopyPlan& plan = *copy.only_plan();
  const Memory& dst = *copy.written().memory;
  const Memory& src = *copy.read().memory;
  const bool host_has_wider_type = is_on_host(src) ? plan.narrows() : plan.widens();
  return !host_has_wider_type &&
         pinning_for(moving_device(dst, src).state(), plan, dst, src) == Pinning::ForKernels;
}

std::optional<Group> group_for_kernels(const PreparedCopy& copy) {
  const CopyPlan& plan = *copy.only_plan();
  const Memory& dst = *copy.written().memory;
  const Memory& src = *copy.read().memory;
  const auto takes_part = [](const Memory& memory) {
    return is_on_host(memory) || has_copy_kernels(memory);
  };
  if (staged_size(plan) > kMaxFusedByKernel || !takes_part(dst) || !takes_part(src) ||
      !KernelBatch::takes(plan, dst.region.start, src.region.start)) {
    return std::nullopt;
  }
  const bool is_one_context = &dst.device.state() == &src.device.state();
  if (is_on_host(dst) || is_on_host(src) ? reaches_across(copy) : is_one_context) {
    return Group{is_one_context ? Fusion::InKernel : Fusion::InKernelWhilePinned,
                 &moving_device(dst, src)};
  }
  if (plan.is_linear() && plan.run > kMaxFusedTransfer) return std::nullopt;
  return Group{Fusion::ThroughStaging, device_of(dst), device_of(src)};
}

Group group_for(const PreparedCopy& copy, CopyBatch::Runs runs) {
  const CopyPlan* plan = copy.only_plan();
  if (plan == nullptr) return {};
  const Memory& dst = *copy.written().memory;
  const Memory& src = *copy.read().memory;
  if (is_on_host(dst) && is_on_host(src)) return {Fusion::OnHost};
  if (runs == CopyBatch::Runs::ManyTimes) {
    if (const std::optional<Group> group = group_for_kernels(copy)) return *group;
  }
  if (is_on_host(dst) && src.region.host_transferable && plan->src_bytes() < kMaxFusedTransfer) {
    return {Fusion::AsDownloads, nullptr, &src.device};
  }
  return {};
}

}  // namespace

CopyBatch::CopyBatch(const std::vector<PreparedCopy>& copies, Runs runs) {
  std::map<Group, std::vector<const PreparedCopy*>> groups;
  for (const PreparedCopy& copy : copies) {
    if (copy.is_empty()) continue;
    copy.written().memory->device.state().check_usable();
    copy.read().memory->device.state().check_usable();
    groups[group_for(copy, runs)].push_back(&copy);
  }
  for (const auto& [group, members] : groups) {
    if (group.fusion == Fusion::AsDownloads) {
      add_downloads(members);
    } else if (group.fusion == Fusion::None || members.size() == 1) {
      add_alone(members);
    } else if (group.fusion == Fusion::OnHost) {
      add_on_host(members);
    } else if (group.fusion == Fusion::ThroughStaging) {
      add_through_staging(members);
    } else {
      add(fuse_in_kernel(members, *group.dst), members);
      if (group.fusion == Fusion::InKernel) continue;
      for (const PreparedCopy* copy : members) fused_.back().unless_pinned.push_back(*copy);
    }
  }
  if (runs == Runs::ManyTimes) {
    for (const PreparedCopy& copy : alone_) copy.build_kernels();
  }
}

void CopyBatch::add(std::unique_ptr<Step> step, Copies copies) {
  Fused fused{std::move(step), {}, std::ssize(copies)};
  fused.operands.reserve(2 * copies.size());
  for (const PreparedCopy* copy : copies) {
    fused.operands.push_back(copy->written());
    fused.nbytes += copy->only_plan()->bytes();
  }
  for (const PreparedCopy* copy : copies) fused.operands.push_back(copy->read());
  fused_.push_back(std::move(fused));
}

void CopyBatch::add_on_host(Copies copies) {
  add(fuse_on_host(copies), copies);
  const Fused& fused = fused_.back();
  ByteRange hull = fused.operands.front().range;
  for (const Access& operand : fused.operands) {
    if (!operand.memory->device.state().is_cpu() || operand.memory->region.sharers) return;
    hull = {std::min(hull.begin, operand.range.begin), std::max(hull.end, operand.range.end)};
  }
  shortcut_ = {fused.step->prepare({}, std::nullopt).job, {nullptr, hull, Mode::ReadWrite}};
}

void CopyBatch::add_through_staging(Copies copies) {
  while (!copies.empty()) {
    std::size_t count = 0;
    for (std::int64_t nbytes = 0; count < copies.size(); ++count) {
      nbytes += staged_size(*copies[count]->only_plan());
      if (nbytes > kMaxFusedStaging) break;
    }
    add(fuse_through_staging(copies.first(count)), copies.first(count));
    copies = copies.subspan(count);
  }
}

void CopyBatch::add_downloads(const std::vector<const PreparedCopy*>& copies) {
  std::vector<Neighbours> groups;
  std::vector<const PreparedCopy*> members;
  std::int64_t nbytes = 0;
  const auto flush = [&] {
    if (!groups.empty()) add(fuse_downloads(groups), members);
    groups.clear();
    members.clear();
    nbytes = 0;
  };
  for (Neighbours& group : find_neighbours(copies, kMaxFusedStaging)) {
    if (group.nbytes > kMaxFusedStaging || !group.is_worth_one_transfer()) {
      add_alone(group.copies);
      continue;
    }
    if (nbytes + group.nbytes > kMaxFusedStaging) flush();
    nbytes += group.nbytes;
    members.insert(members.end(), group.copies.begin(), group.copies.end());
    groups.push_back(std::move(group));
  }
  flush();
}

void CopyBatch::add_alone(Copies copies) {
  for (const PreparedCopy* copy : copies) alone_.push_back(*copy);
}

void CopyBatch::run(const std::optional<Queue>& queue) const {
  std::span<const Fused> fused = fused_;
  if (shortcut_ && !queue && is_ready(shortcut_->hull) &&
      !(is_host_memory_listed && may_be_shared_on_host(shortcut_->hull.range))) {
    Writing writing;
    shortcut_->job(writing);
    fused = fused.subspan(1);
  }
  std::vector<Work> works;
  for (const Fused& each : fused) {
    if (std::ranges::all_of(each.unless_pinned, reaches_across)) {
      works.push_back(each.step->prepare(each.operands, queue));
    } else {
      for (const PreparedCopy& copy : each.unless_pinned) works.push_back(copy.prepare(queue));
    }
  }
  for (const PreparedCopy& copy : alone_) {
    const bool is_all_on_host =
        is_on_host(*copy.written().memory) && is_on_host(*copy.read().memory);
    if (copy.only_plan() != nullptr && !is_all_on_host) {
      works.push_back(copy.prepare(queue));
    } else {
      copy.run(queue);
    }
  }
  run_together(std::move(works), queue);
}

void CopyBatch::explain(Explanation& explanation) const {
  for (const Fused& fused : fused_) {
    explanation.add(concat(fused.step->describe(), "\nfused: ", fused.copies, " copies"),
                    fused.nbytes, fused.step->staged_bytes());
  }
  for (const PreparedCopy& copy : alone_) copy.explain(explanation);
}

}  // namespace devferry::detail
