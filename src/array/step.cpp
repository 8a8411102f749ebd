#include "array/step.hpp"

#include <utility>

#include "array/copy_kernels.hpp"
#include "array/fill.hpp"
#include "array/mapped.hpp"
#include "array/pitched.hpp"
#include "array/relay.hpp"
#include "array/route.hpp"
#include "array/staged.hpp"
#include "hostcopy/hostcopy.hpp"
#include "runtime/exhaustion.hpp"
#include "runtime/foreign_work.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

/// Up to this size, CUDA's driver takes a pageable upload without waiting for the stream.
constexpr std::int64_t kSmallUpload = 64 * kKiB;

/// A plan and its two sides. The accesses of a step's work keep both alive for as long as it needs
/// them.
struct Ends {
  CopyPlan plan;
  const Memory& dst;
  const Memory& src;

  const Device& device() const { return moving_device(dst, src); }

  Job job(void (*copy)(const CopyPlan&, const Memory&, const Memory&, Writing&)) const {
    return [copy, ends = *this](Writing& writing) { copy(ends.plan, ends.dst, ends.src, writing); };
  }

  Blocking blocking_over_link(std::int64_t transferred_bytes,
                              const std::optional<Queue>& queue) const {
    const DeviceState& mover = device().state();
    const bool is_small_upload = is_on_host(src) && transferred_bytes <= kSmallUpload;
    const bool blocks = queue && mover.info().blocks_on_pageable && !is_small_upload &&
                        (is_on_host(dst) || is_on_host(src)) &&
                        pinning_for(mover, plan, dst, src) == Pinning::None;
    return blocks ? Blocking::InTheDriver : Blocking::Never;
  }
};

class HostStep final : public Step {
 public:
  explicit HostStep(Ends ends) : ends_(std::move(ends)) {}

  std::string describe() const override {
    const bool mapped = !is_on_host(ends_.dst) || !is_on_host(ends_.src);
    return concat("route: host\nmethod: ", mapped ? "mapped, " : "",
                  hostcopy::describe(ends_.plan));
  }

  Work prepare(Accesses operands, const std::optional<Queue>& /*queue*/) const override {
    return {std::move(operands), ends_.job(copy_on_host)};
  }

 private:
  Ends ends_;
};

class StagedStep final : public Step {
 public:
  explicit StagedStep(Ends ends) : ends_(std::move(ends)) {}

  std::string describe() const override {
    return "route: staged\nmethod: in pieces, through host staging";
  }

  std::int64_t staged_bytes() const override {
    return staging_bytes(ends_.plan, ends_.dst, ends_.src);
  }

  Work prepare(Accesses operands, const std::optional<Queue>& /*queue*/) const override {
    return {std::move(operands), ends_.job(copy_staged)};
  }

 private:
  Ends ends_;
};

class TransferStep final : public Step {
 public:
  explicit TransferStep(Ends ends)
      : ends_(std::move(ends)),
        pitched_(ends_.plan, location_for(ends_.device().state(), ends_.dst),
                 location_for(ends_.device().state(), ends_.src),
                 ends_.device().state().context()) {}

  std::string describe() const override {
    if (ends_.plan.is_linear()) return "route: transfer\nmethod: one linear transfer";
    const std::int64_t count = pitched_.transfer_count();
    return concat("route: pitched\nmethod: ", count, " rectangular transfer", count > 1 ? "s" : "");
  }

  Work prepare(Accesses operands, const std::optional<Queue>& queue) const override {
    return {.accesses = std::move(operands),
            .commands = [pitched = pitched_](
                            Stream& stream, Writing& writing) { pitched.enqueue(stream, writing); },
            .device = &ends_.device(),
            .blocking = ends_.blocking_over_link(ends_.plan.bytes(), queue)};
  }

 private:
  Ends ends_;
  PitchedCopy pitched_;
};

class KernelStep final : public Step {
 public:
  explicit KernelStep(const Ends& ends)
      : device_(ends.device()), kernel_(ends.plan, ends.dst.region.start, ends.src.region.start) {}

  std::string describe() const override { return "route: kernel\nmethod: " + kernel_.describe(); }

  Work prepare(Accesses operands, const std::optional<Queue>& /*queue*/) const override {
    return {.accesses = std::move(operands),
            .commands = KernelCopy(kernel_).to_commands(device_.state()),
            .device = &device_};
  }

 private:
  const Device& device_;
  KernelCopy kernel_;
};

class FillStep final : public Step {
 public:
  FillStep(Fill fill, const Device& device) : fill_(std::move(fill)), device_(device) {}

  std::string describe() const override { return "route: fill\nmethod: a memset or one kernel"; }

  Work prepare(Accesses operands, const std::optional<Queue>& /*queue*/) const override {
    operands.pop_back();  // The source has been read already.
    return {.accesses = std::move(operands),
            .commands = fill_.prepare(device_.state()),
            .device = &device_};
  }

 private:
  Fill fill_;
  const Device& device_;
};

class PeerStep final : public Step {
 public:
  explicit PeerStep(Ends ends) : ends_(std::move(ends)) {}

  std::string describe() const override {
    return concat("route: peer\nmethod: ", ends_.plan.is_linear()
                                               ? "one linear transfer"
                                               : "in pieces, packed on the devices");
  }

  std::int64_t staged_bytes() const override { return peer_staging_bytes(ends_.plan); }

  Work prepare(Accesses operands, const std::optional<Queue>& queue) const override {
    const auto& [plan, dst, src] = ends_;
    if (!plan.is_linear()) return {std::move(operands), ends_.job(copy_between_peers)};
    const PeerTransfer transfer{{&dst.device.state().context(), dst.region.start + plan.dst_offset},
                                {&src.device.state().context(), src.region.start + plan.src_offset},
                                plan.run};
    return {.accesses = std::move(operands),
            .commands = [transfer](Stream& stream,
                                   Writing&) { stream.transfer_between_peers(transfer); },
            .device = queue && queue->device() == dst.device ? &dst.device : &src.device};
  }

 private:
  Ends ends_;
};

class RelayStep final : public Step {
 public:
  explicit RelayStep(Ends ends)
      : ends_(std::move(ends)),
        // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the route was chosen by this call.
        relay_(*Relay::plan(ends_.plan, ends_.dst, ends_.src, true)) {}

  std::string describe() const override { return "route: relay\nmethod: " + relay_.describe(); }

  std::int64_t staged_bytes() const override { return relay_.scratch_bytes(); }

  // Staging needs far less device memory, so it is the way out when the device is nearly full.
  Work prepare(Accesses operands, const std::optional<Queue>& queue) const override {
    DeviceState& device = ends_.device().state();
    if (!queue || !is_queue_of(ends_.device(), queue)) return {std::move(operands), job(device)};
    Location scratch;
    if (relay_.scratch_bytes() > 0) {
      const auto block =
          unless_exhausted([&] { return queue->state().scratch(relay_.scratch_bytes()); });
      if (!block) return {std::move(operands), ends_.job(copy_staged)};
      operands.push_back(Access::whole(*block, Mode::Write));
      scratch = block->memory()->region.start;
    }
    return {.accesses = std::move(operands),
            .commands = relay_.prepare(device, scratch),
            .device = &ends_.device(),
            .blocking = ends_.blocking_over_link(relay_.scratch_bytes(), queue)};
  }

 private:
  Job job(DeviceState& device) const {
    return [relay = relay_, staged = ends_.job(copy_staged), &device](Writing& writing) {
      std::optional<Location> scratch;
      device.with_borrowed_stream([&](BorrowedStream& borrowed) {
        scratch = unless_exhausted([&] { return borrowed.device_staging(relay.scratch_bytes()); });
        if (scratch) relay.prepare(device, *scratch)(borrowed.stream(), writing);
      });
      if (!scratch) staged(writing);
    };
  }

  Ends ends_;
  Relay relay_;
};

// The host could do this too, but a caller whose stream is shared would have to wait for it.
bool is_queued_fill_of_pinned(const Ends& ends, const std::optional<Queue>& queue) {
  const auto& [plan, dst, src] = ends;
  const DeviceState& device = dst.device.state();
  return queue && is_queue_of(dst.device, queue) && !queue->state().copies_on_host() &&
         dst.region.start.residence == Residence::Pinned && dst.region.kernel_accessible &&
         is_on_host(src) && is_fill(plan, dst) &&
         pinning_for(device, plan, dst, src) == Pinning::None;
}

bool can_read_now(const Access& read, const std::optional<Queue>& queue) {
  // Only if the driver copies pageable memory within the call is it certain that another user of
  // the queue's stream has no write pending.
  const bool may_have_hidden_write =
      queue && queue->state().is_shared() && !queue->device().state().info().blocks_on_pageable;
  return !may_have_hidden_write && is_ready(read) && !may_have_foreign_work(*read.memory);
}

}  // namespace

std::unique_ptr<Step> choose_step(const CopyPlan& plan, const Memory& dst, const Access& read,
                                  const std::optional<Queue>& queue) {
  const Memory& src = *read.memory;
  Ends ends{plan, dst, src};
  Circumstances circumstances{.is_queued = is_queue_of(ends.device(), queue)};
  circumstances.may_map = !queue || !circumstances.is_queued || queue->state().copies_on_host();
  Route route = is_queued_fill_of_pinned(ends, queue) ? Route::Fill
                                                      : choose_route(plan, dst, src, circumstances);
  if (route == Route::Fill) {
    if (auto fill = can_read_now(read, queue) ? Fill::read(plan, dst, src) : std::nullopt) {
      return std::make_unique<FillStep>(*std::move(fill), dst.device);
    }
    circumstances.can_read_source = false;
    route = choose_route(plan, dst, src, circumstances);
  }
  switch (route) {
    case Route::Host:
      return std::make_unique<HostStep>(std::move(ends));
    case Route::Staged:
      return std::make_unique<StagedStep>(std::move(ends));
    case Route::Kernel:
      return std::make_unique<KernelStep>(ends);
    case Route::Relay:
      return std::make_unique<RelayStep>(std::move(ends));
    case Route::Peer:
      return std::make_unique<PeerStep>(std::move(ends));
    default:
      return std::make_unique<TransferStep>(std::move(ends));
  }
}

}  // namespace devferry::detail
