#include "array/step.hpp"

#include <utility>

#include "array/copy_kernels.hpp"
#include "array/fill.hpp"
#include "array/mapped.hpp"
#include "array/pitched.hpp"
#include "array/relay.hpp"
#include "array/route.hpp"
#include "array/staged.hpp"
#include "devferry/error.hpp"
#include "runtime/foreign_work.hpp"
#include "runtime/running.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {
namespace {

/// Up to this size, CUDA's driver takes a pageable upload without waiting for the stream.
constexpr std::int64_t kSmallUpload = 64 * kKiB;

template <class Allocate>
auto unless_exhausted(const Allocate& allocate) -> std::optional<decltype(allocate())> {
  try {
    return allocate();
  } catch (const OutOfMemoryError&) {
    return std::nullopt;
  }
}

}  // namespace

// The accesses keep both memories alive for as long as a job needs them.
Step::Step(const CopyPlan& plan, const Memory& dst, const Access& read,
           const std::optional<Queue>& queue)
    : plan_(plan),
      dst_(dst),
      src_(*read.memory),
      queue_(queue),
      others_{read},
      device_(&moving_device(dst_, src_)) {
  const bool is_queued = is_queue_of(*device_, queue);
  Route route =
      is_queued_fill_of_pinned() ? Route::Fill : choose_route(plan, dst_, src_, {is_queued});
  if (route == Route::Fill) {
    if (auto fill = can_read_source() ? prepare_fill(plan, dst_, src_) : std::nullopt) {
      device_ = &dst_.device;
      commands_ = *std::move(fill);
      others_.clear();
      return;
    }
    route = choose_route(plan, dst_, src_, {is_queued, false});
  }

  DeviceState& device = device_->state();
  if (route == Route::Host || route == Route::Staged) {
    job_ = [route, plan, &dst = dst_, &src = src_](Writing& writing) {
      (route == Route::Host ? copy_on_host : copy_staged)(plan, dst, src, writing);
    };
  } else if (route == Route::Peer) {
    prepare_between_peers();
  } else if (route == Route::Relay) {
    prepare_relay();
  } else if (route == Route::Kernel) {
    KernelCopy kernel(plan, dst_.region.start, src_.region.start);
    kernel.prepare(device);
    commands_ = [kernel = std::move(kernel)](Stream& stream, Writing& writing) {
      kernel.enqueue(stream, writing);
    };
  } else {
    commands_ = [pitched = PitchedCopy(plan, location_for(device, dst_), location_for(device, src_),
                                       device.context())](Stream& stream, Writing& writing) {
      pitched.enqueue(stream, writing);
    };
    blocking_ = blocking_over_link(plan.bytes());
  }
}

void Step::run(const Access& written) && {
  others_.insert(others_.begin(), written);
  if (job_) {
    run_job(queue_, std::move(others_), std::move(job_));
  } else {
    run_on_device(*device_, queue_, std::move(others_), std::move(commands_), blocking_);
  }
}

void Step::prepare_between_peers() {
  if (!plan_.axes.empty()) {
    job_ = [plan = plan_, &dst = dst_, &src = src_](Writing& writing) {
      copy_between_peers(plan, dst, src, writing);
    };
    return;
  }
  const PeerTransfer transfer{
      {&dst_.device.state().context(), dst_.region.start + plan_.dst_offset},
      {&src_.device.state().context(), src_.region.start + plan_.src_offset},
      plan_.run};
  device_ = queue_ && queue_->device() == dst_.device ? &dst_.device : &src_.device;
  commands_ = [transfer](Stream& stream, Writing&) { stream.transfer_between_peers(transfer); };
}

void Step::prepare_relay() {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the route was chosen by this same call.
  Relay relay = *Relay::plan(plan_, dst_, src_, true);
  DeviceState& device = device_->state();
  // Staging needs far less device memory, so it is the way out when the device is nearly full.
  Job staged = [plan = plan_, &dst = dst_, &src = src_](Writing& writing) {
    copy_staged(plan, dst, src, writing);
  };
  if (!queue_ || !is_queue_of(*device_, queue_)) {
    job_ = [relay = std::move(relay), staged = std::move(staged), &device](Writing& writing) {
      std::optional<Location> scratch;
      device.with_borrowed_stream([&](BorrowedStream& borrowed) {
        scratch = unless_exhausted([&] { return borrowed.device_staging(relay.scratch_bytes()); });
        if (scratch) relay.prepare(device, *scratch)(borrowed.stream(), writing);
      });
      if (!scratch) staged(writing);
    };
    return;
  }
  Location scratch;
  if (relay.scratch_bytes() > 0) {
    const auto block =
        unless_exhausted([&] { return queue_->state().scratch(relay.scratch_bytes()); });
    if (!block) {
      job_ = std::move(staged);
      return;
    }
    others_.push_back(Access::whole(*block, Mode::Write));
    scratch = block->memory()->region.start;
  }
  commands_ = relay.prepare(device, scratch);
  blocking_ = blocking_over_link(relay.scratch_bytes());
}

// The host could do this too, but a caller whose stream is shared would have to wait for it.
bool Step::is_queued_fill_of_pinned() const {
  const DeviceState& device = dst_.device.state();
  return is_queue_of(dst_.device, queue_) && !device.info().shares_host_memory &&
         dst_.region.start.residence == Residence::Pinned && dst_.region.kernel_accessible &&
         is_on_host(src_) && is_fill(plan_, dst_) &&
         pinning_for(device, plan_, dst_, src_) == Pinning::None;
}

bool Step::can_read_source() const {
  // Only if the driver copies pageable memory within the call is it certain that another user of
  // the queue's stream has no write pending.
  const bool may_have_hidden_write =
      queue_ && queue_->state().is_shared() && !queue_->device().state().info().blocks_on_pageable;
  return !may_have_hidden_write && is_ready(others_.front()) && !may_have_foreign_work(src_);
}

Blocking Step::blocking_over_link(std::int64_t transferred_bytes) const {
  const DeviceState& device = device_->state();
  const bool is_small_upload = is_on_host(src_) && transferred_bytes <= kSmallUpload;
  const bool blocks = queue_ && device.info().blocks_on_pageable && !is_small_upload &&
                      (is_on_host(dst_) || is_on_host(src_)) &&
                      pinning_for(device, plan_, dst_, src_) == Pinning::None;
  return blocks ? Blocking::InTheDriver : Blocking::Never;
}

}  // namespace devferry::detail
