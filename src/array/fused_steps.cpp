#include "array/fused_steps.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "array/host_batch.hpp"
#include "array/kernel_batch.hpp"
#include "array/route.hpp"
#include "array/split.hpp"
#include "array/staged.hpp"
#include "devferry/error.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

/// Each copy's part of the staging starts at a multiple of the widest word.
constexpr std::int64_t kStagingAlignment = 16;

std::string counted(std::int64_t count, const char* one, const char* several) {
  return count == 1 ? concat("one ", one) : concat(count, ' ', several);
}

const Memory& dst_of(const PreparedCopy* copy) { return *copy->written().memory; }
const Memory& src_of(const PreparedCopy* copy) { return *copy->read().memory; }

class FusedOnHost final : public Step {
 public:
  explicit FusedOnHost(Copies copies) {
    for (const PreparedCopy* copy : copies) {
      batch_->add(*copy->only_plan(), dst_of(copy).region.start.address,
                  src_of(copy).region.start.address);
    }
  }

  std::string describe() const override {
    return "route: host\nmethod: one pass on " + counted(batch_->threads(), "thread", "threads");
  }

  Work prepare(Accesses operands, const std::optional<Queue>& /*queue*/) const override {
    return {std::move(operands), [batch = batch_](Writing& writing) {
              writing.begin();
              batch->run();
            }};
  }

 private:
  std::shared_ptr<HostBatch> batch_ = std::make_shared<HostBatch>();
};

class FusedInKernel final : public Step {
 public:
  FusedInKernel(Copies copies, const Device& device) : table_(build(copies, device)) {}

  std::string describe() const override {
    return "route: kernel\nmethod: " + counted(batch_->launch_count(), "launch", "launches");
  }

  Work prepare(Accesses operands, const std::optional<Queue>& /*queue*/) const override {
    operands.push_back(Access::whole(table_, Mode::Read));
    return {.accesses = std::move(operands),
            .commands = [batch = batch_](Stream& stream,
                                         Writing& writing) { batch->enqueue(stream, {}, writing); },
            .device = &table_.device()};
  }

 private:
  Buffer build(Copies copies, const Device& device) {
    for (const PreparedCopy* copy : copies) {
      batch_->add(*copy->only_plan(), location_for(device.state(), dst_of(copy)),
                  location_for(device.state(), src_of(copy)));
    }
    return batch_->build(device);
  }

  std::shared_ptr<KernelBatch> batch_ = std::make_shared<KernelBatch>();
  Buffer table_;
};

/// What packs copies into staging memory, or unpacks them from it.
struct StagingEnd {
  DeviceState* device = nullptr;  ///< Null for the host.
  HostBatch on_host;
  KernelBatch kernels;
  /// Downloads to do instead of kernels. Each has its offset in the staging as `dst.start.offset`.
  std::vector<Transfer> downloads;
  std::optional<Buffer> table;

  explicit StagingEnd(const Memory& memory)
      : device(is_on_host(memory) ? nullptr : &memory.device.state()) {}

  std::string describe() const {
    if (device == nullptr) return "the host";
    if (kernels.empty()) return counted(std::ssize(downloads), "transfer", "transfers");
    return counted(kernels.launch_count(), "launch", "launches") + " and one transfer";
  }
};

struct Staging {
  StagingEnd from;
  StagingEnd to;
  std::int64_t nbytes = 0;

  struct Member {
    CopyPlan plan;
    const Memory* dst = nullptr;
    const Memory* src = nullptr;
  };
  /// The copies, if fusing them takes scratch memory on a device. One by one they take little or
  /// none, which is the way out when the device is full.
  std::vector<Member> members = {};

  void run(Writing& writing) const {
    try {
      run_fused(writing);
    } catch (const OutOfMemoryError&) {
      if (members.empty() || writing.has_begun()) throw;
      for (const auto& [plan, dst, src] : members) copy_staged(plan, *dst, *src, writing);
    }
  }

  void run_fused(Writing& writing) const {
    if (from.device == nullptr) {
      to.device->with_borrowed_stream([&](BorrowedStream& borrowed) {
        const Location host = borrowed.host_staging(0, nbytes);
        from.on_host.run(host.address);
        upload(borrowed, host, writing);
      });
      return;
    }
    from.device->with_borrowed_stream([&](BorrowedStream& borrowed) {
      const Location host = borrowed.host_staging(0, nbytes);
      download(borrowed, host);
      if (to.device == nullptr) {
        writing.begin();
        to.on_host.run(host.address);
        return;
      }
      to.device->with_borrowed_stream(
          [&](BorrowedStream& receiver) { upload(receiver, {.address = host.address}, writing); });
    });
  }

  void download(BorrowedStream& borrowed, Location host) const {
    if (!from.kernels.empty()) {
      Writing to_scratch;
      const Location scratch = borrowed.device_staging(nbytes);
      from.kernels.enqueue(borrowed.stream(), scratch, to_scratch);
      borrowed.stream().transfer({{host}, {scratch}, nbytes});
    }
    for (Transfer transfer : from.downloads) {
      transfer.dst.start = {.address = host.address + transfer.dst.start.offset};
      borrowed.stream().transfer(transfer);
    }
    borrowed.stream().synchronize();
  }

  void upload(BorrowedStream& borrowed, Location host, Writing& writing) const {
    const Location scratch = borrowed.device_staging(nbytes);
    borrowed.stream().transfer({{scratch}, {host}, nbytes});
    to.kernels.enqueue(borrowed.stream(), scratch, writing);
  }
};

class FusedThroughStaging final : public Step {
 public:
  explicit FusedThroughStaging(Staging staging)
      : staging_(std::make_shared<const Staging>(std::move(staging))) {}

  std::string describe() const override {
    return concat("route: staged\nmethod: packed by ", staging_->from.describe(), ", unpacked by ",
                  staging_->to.describe());
  }

  std::int64_t staged_bytes() const override {
    const auto copies_on = [](const StagingEnd& end) { return end.kernels.empty() ? 0 : 1; };
    return staging_->nbytes * (1 + copies_on(staging_->from) + copies_on(staging_->to));
  }

  // The job owns the tables.
  Work prepare(Accesses operands, const std::optional<Queue>& /*queue*/) const override {
    return {std::move(operands), [staging = staging_](Writing& writing) { staging->run(writing); }};
  }

 private:
  std::shared_ptr<const Staging> staging_;
};

/// The host only closes or opens the gaps, and leaves any transposing to a device.
Split split_for_staging(const CopyPlan& plan, const Staging& staging) {
  if (staging.from.device == nullptr) {
    return split_like_source(plan, converts_to_receive(plan, true));
  }
  const bool host_receives = staging.to.device == nullptr;
  return split_like_destination(
      plan, false, host_receives ? converts_to_send(plan, true) : converts_to_receive(plan, true));
}

}  // namespace

std::int64_t staged_size(const CopyPlan& plan) {
  return round_up(std::max(plan.bytes(), plan.src_bytes()), kStagingAlignment);
}

std::unique_ptr<Step> fuse_on_host(Copies copies) { return std::make_unique<FusedOnHost>(copies); }

std::unique_ptr<Step> fuse_in_kernel(Copies copies, const Device& device) {
  return std::make_unique<FusedInKernel>(copies, device);
}

std::unique_ptr<Step> fuse_through_staging(Copies copies) {
  Staging staging{StagingEnd(src_of(copies.front())), StagingEnd(dst_of(copies.front()))};
  auto& [from, to, nbytes, members] = staging;
  for (const PreparedCopy* copy : copies) {
    members.push_back({*copy->only_plan(), &dst_of(copy), &src_of(copy)});
    Split split = split_for_staging(*copy->only_plan(), staging);
    split.in.dst_offset += nbytes;
    split.out.src_offset += nbytes;
    nbytes += round_up(split.nbytes, kStagingAlignment);
    if (from.device == nullptr) {
      from.on_host.add(split.in, nullptr, src_of(copy).region.start.address);
    } else {
      from.kernels.add(split.in, std::nullopt, src_of(copy).region.start);
    }
    if (to.device == nullptr) {
      to.on_host.add(split.out, dst_of(copy).region.start.address, nullptr);
    } else {
      to.kernels.add(split.out, dst_of(copy).region.start, std::nullopt);
    }
  }
  if (from.device != nullptr) from.table = from.kernels.build(src_of(copies.front()).device);
  if (to.device != nullptr) to.table = to.kernels.build(dst_of(copies.front()).device);
  return std::make_unique<FusedThroughStaging>(std::move(staging));
}

std::unique_ptr<Step> fuse_downloads(std::span<const Neighbours> groups) {
  const PreparedCopy* any = groups.front().copies.front();
  Staging staging{StagingEnd(src_of(any)), StagingEnd(dst_of(any))};
  for (const Neighbours& group : groups) {
    const PreparedCopy* first = group.copies.front();
    const std::int64_t start = first->read().range.begin;
    const Memory& memory = src_of(first);
    staging.from.downloads.push_back({{{.offset = staging.nbytes}},
                                      {memory.region.start + (start - position_of(memory).offset)},
                                      group.nbytes});
    for (const PreparedCopy* copy : group.copies) {
      CopyPlan plan = *copy->only_plan();
      plan.src_offset += staging.nbytes + position_of(src_of(copy)).offset - start;
      staging.to.on_host.add(plan, dst_of(copy).region.start.address, nullptr);
    }
    staging.nbytes += group.nbytes;
  }
  return std::make_unique<FusedThroughStaging>(std::move(staging));
}

}  // namespace devferry::detail
