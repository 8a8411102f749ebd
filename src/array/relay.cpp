#include "array/relay.hpp"

#include <algorithm>
#include <utility>

#include "array/copy_kernels.hpp"
#include "array/pitched.hpp"
#include "array/route.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {
namespace {

constexpr std::int64_t kMaxScratch = 64 * kMiB;
/// An upload sends the gaps along with the elements if that at most multiplies its bytes by this.
/// The host would have to read most of those cache lines too.
constexpr std::int64_t kMaxSpanPerByte = 4;

/// The location of scratch memory, for planning before there is any.
constexpr Location kSomeScratch{.residence = Residence::Device};

bool is_one_transfer(const CopyPlan& plan, Location dst, Location src, const Context& context) {
  const PitchedCopy pitched(plan, dst, src, context);
  return pitched.transfer_count() == 1 && pitched.is_efficient();
}

bool is_mostly_dense(const CopyPlan& plan) {
  return plan.src_span().size() <= kMaxSpanPerByte * plan.src_bytes();
}

std::optional<Split> split_upload(const CopyPlan& piece, Location host, const Context& context) {
  Split split = split_like_source(piece, Converts::OnTheWayOut);
  if (is_one_transfer(split.in, kSomeScratch, host, context)) return split;
  return is_mostly_dense(piece) ? std::optional(split_as_span(piece)) : std::nullopt;
}

// Unlike an upload, this cannot send the gaps along, because they may hold other data.
std::optional<Split> split_download(const CopyPlan& piece, Location host, const Context& context) {
  const Split split = split_like_destination(piece, true, Converts::OnTheWayIn);
  return is_one_transfer(split.out, host, kSomeScratch, context) ? std::optional(split)
                                                                 : std::nullopt;
}

/// One piece's commands.
struct Leg {
  KernelCopy kernel;
  std::optional<PitchedCopy> transfer = std::nullopt;
};

}  // namespace

std::optional<Relay> Relay::plan(const CopyPlan& plan, const Memory& dst, const Memory& src,
                                 bool reach_across) {
  const DeviceState& device = moving_device(dst, src).state();
  Relay relay;
  relay.dst_ = location_for(device, dst);
  relay.src_ = location_for(device, src);
  relay.is_upload_ = is_on_host(src);
  const auto split = [&](const CopyPlan& piece) -> std::optional<Split> {
    std::optional<Split> found = relay.is_upload_
                                     ? split_upload(piece, relay.src_, device.context())
                                     : split_download(piece, relay.dst_, device.context());
    return found && found->nbytes <= kMaxScratch ? found : std::nullopt;
  };

  if (std::optional<Split> whole = split(plan)) {
    relay.pieces_.push_back({plan, std::move(whole)});
  } else {
    const bool sends_gaps = relay.is_upload_ && is_mostly_dense(plan);
    const std::int64_t growth = sends_gaps ? ceil_div(plan.src_span().size(), plan.src_bytes()) : 1;
    for_each_piece(plan, kMaxScratch / growth,
                   [&](const CopyPlan& piece) { relay.pieces_.push_back({piece, split(piece)}); });
  }
  if (std::ranges::any_of(relay.pieces_, [](const Piece& piece) { return !piece.split; })) {
    if (!reach_across || pinning_for(device, plan, dst, src) != Pinning::ForKernels) {
      return std::nullopt;
    }
    relay.pieces_ = {{plan, std::nullopt}};
  }
  for (const Piece& piece : relay.pieces_) {
    if (piece.split) relay.scratch_bytes_ = std::max(relay.scratch_bytes_, piece.split->nbytes);
  }
  return relay;
}

std::string Relay::describe() const {
  if (scratch_bytes_ == 0) return "a kernel that reaches into pinned memory";
  const std::string steps =
      is_upload_ ? "one transfer, then a kernel" : "a kernel, then one transfer";
  return pieces_.size() == 1 ? steps : steps + ", for each piece";
}

StoredCommands Relay::prepare(DeviceState& device, Location scratch) const {
  std::vector<Leg> legs;
  for (const auto& [whole, split] : pieces_) {
    if (!split) {
      legs.push_back({KernelCopy(whole, dst_, src_)});
    } else if (is_upload_) {
      legs.push_back({KernelCopy(split->out, dst_, scratch),
                      PitchedCopy(split->in, scratch, src_, device.context())});
    } else {
      legs.push_back({KernelCopy(split->in, scratch, src_),
                      PitchedCopy(split->out, dst_, scratch, device.context())});
    }
    legs.back().kernel.prepare(device);
  }
  return [legs = std::move(legs), is_upload = is_upload_](Stream& stream, Writing& writing) {
    Writing to_scratch;
    for (const auto& [kernel, transfer] : legs) {
      if (transfer && is_upload) transfer->enqueue(stream, to_scratch);
      kernel.enqueue(stream, transfer && !is_upload ? to_scratch : writing);
      if (transfer && !is_upload) transfer->enqueue(stream, writing);
    }
  };
}

}  // namespace devferry::detail
