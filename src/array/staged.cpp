#include "array/staged.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <optional>
#include <utility>

#include "array/copy_kernels.hpp"
#include "array/pitched.hpp"
#include "array/route.hpp"
#include "array/split.hpp"
#include "hostcopy/hostcopy.hpp"
#include "runtime/exhaustion.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {
namespace {

/// The bytes of the wider side, which is what `for_each_piece` limits.
std::int64_t size_of(const CopyPlan& plan) { return std::max(plan.bytes(), plan.src_bytes()); }

/// The size of the pieces that a staged copy is split into. There must be enough pieces for most of
/// the host's work to overlap with transfers, and each must be large enough to hide a transfer's
/// fixed cost, which on a fast link takes 2 MiB. A large linear copy, as in pickling, keeps its
/// staging within a few percent of its size. A strided copy needs larger pieces so that its rows
/// stay long.
std::int64_t piece_bytes(const CopyPlan& plan) {
  const bool linear = plan.is_linear();
  const auto share = std::bit_floor(static_cast<std::uint64_t>(size_of(plan) / (linear ? 128 : 8)));
  return std::clamp(static_cast<std::int64_t>(share), 2 * kMiB, 8 * kMiB);
}

/// The host copy settings for the pieces of `plan`. One thread is slower than a GPU's bus and would
/// only match the driver's own staging, so a piece is split among threads at a smaller size than a
/// standalone copy would be.
hostcopy::Machine machine_for_pieces(const CopyPlan& plan) {
  hostcopy::Machine machine = hostcopy::this_machine();
  if (size_of(plan) > piece_bytes(plan)) machine.task_bytes /= 4;
  return machine;
}

/// One device's end of the pipeline.
class DeviceEnd {
 public:
  DeviceEnd(const Memory& memory, BorrowedStream& borrowed)
      : memory_(memory),
        device_(memory.device.state()),
        start_(memory.region.start),
        borrowed_(borrowed) {}

  /// Allocates the host staging for pieces of `nbytes` in advance, so that a failure to allocate
  /// cannot leave the destination half written.
  void reserve(std::int64_t nbytes) {
    for (int slot = 0; slot < BorrowedStream::kSlots; ++slot) borrowed_.host_staging(slot, nbytes);
  }

  /// Whether the device can convert pieces like `piece`. That takes kernels and scratch memory,
  /// which this allocates. If the device is full, the host converts instead.
  bool can_convert(const CopyPlan& piece) {
    if (!can_convert_) {
      const auto allocate = [&] {
        return borrowed_.device_staging(std::min(piece.bytes(), piece.src_bytes()));
      };
      can_convert_ = has_copy_kernels(memory_) && unless_exhausted(allocate);
    }
    return *can_convert_;
  }

  /// Starts to download `split.in` into a slot of host staging, and returns the slot's address.
  const std::byte* download(const Split& split, int slot) {
    Writing staging;
    const Location host = borrowed_.host_staging(slot, split.nbytes);
    if (!memory_.region.host_transferable || !try_transfers(split.in, host, start_, staging)) {
      const Location packed = borrowed_.device_staging(split.nbytes);
      copy_within(split.in, packed, start_, staging);
      borrowed_.stream().transfer({{host}, {packed}, split.nbytes});
    }
    in_flight_.at(slot) = borrowed_.stream().record();
    return host.address;
  }

  /// Starts to upload `piece`, whose source is on the host. `source` may be reused once this
  /// returns.
  void upload(const CopyPlan& piece, const std::byte* source, int slot,
              const hostcopy::Machine& machine, Writing& writing) {
    const bool has_kernels = has_copy_kernels(memory_);
    const Split split = split_like_destination(
        piece, !has_kernels, converts_to_receive(piece, piece.widens() && can_convert(piece)));
    wait(slot);
    const Location host = borrowed_.host_staging(slot, split.nbytes);
    hostcopy::run(split.in, host.address, source, machine);
    if (!memory_.region.host_transferable || !try_transfers(split.out, start_, host, writing)) {
      const Location packed = borrowed_.device_staging(split.nbytes);
      borrowed_.stream().transfer({{packed}, {host}, split.nbytes});
      copy_within(split.out, start_, packed, writing);
    }
    in_flight_.at(slot) = borrowed_.stream().record();
  }

  /// Starts to copy `split` to a peer's memory.
  void send(const Split& split, DeviceEnd& peer, Writing& writing) {
    const bool packs = !split.in.is_linear();
    const bool unpacks = !split.out.is_linear();
    const Location from =
        packs ? borrowed_.device_staging(split.nbytes) : start_ + split.in.src_offset;
    const Location to =
        unpacks ? peer.borrowed_.device_staging(split.nbytes) : peer.start_ + split.out.dst_offset;
    Writing staging;
    if (packs) launch(split.in, from, start_, staging);
    // The peer may still be unpacking the previous piece.
    borrowed_.stream().wait(peer.borrowed_.stream().record());
    borrowed_.stream().transfer_between_peers(
        {{&peer.device_.context(), to}, {&device_.context(), from}, split.nbytes});
    if (!unpacks) writing.begin();
    peer.borrowed_.stream().wait(borrowed_.stream().record());
    if (unpacks) peer.launch(split.out, peer.start_, to, writing);
  }

  void wait(int slot) {
    if (const auto fence = std::exchange(in_flight_.at(slot), nullptr)) fence->wait();
  }

 private:
  /// Enqueues transfers, unless a kernel is available and would be better.
  bool try_transfers(const CopyPlan& plan, Location dst, Location src, Writing& writing) {
    if (plan.conversion) return false;
    const PitchedCopy pitched(plan, dst, src, device_.context());
    if (!pitched.is_efficient() && has_copy_kernels(memory_)) return false;
    pitched.enqueue(borrowed_.stream(), writing);
    return true;
  }

  /// Copies between the memory and the device's staging buffer, in either direction.
  void copy_within(const CopyPlan& plan, Location dst, Location src, Writing& writing) {
    if (memory_.region.host_transferable || !try_transfers(plan, dst, src, writing)) {
      launch(plan, dst, src, writing);
    }
  }

  void launch(const CopyPlan& plan, Location dst, Location src, Writing& writing) {
    KernelCopy kernel(plan, dst, src);
    kernel.prepare(device_);
    kernel.enqueue(borrowed_.stream(), writing);
  }

  const Memory& memory_;
  DeviceState& device_;
  Location start_;
  BorrowedStream& borrowed_;
  std::optional<bool> can_convert_;
  std::array<std::shared_ptr<Fence>, BorrowedStream::kSlots> in_flight_;
};

/// Calls `use` with a `DeviceEnd` for `memory`, or with null if the memory is on the host.
void with_end(const Memory& memory, FunctionRef<void(DeviceEnd*)> use) {
  if (is_on_host(memory)) {
    use(nullptr);
    return;
  }
  memory.device.state().with_borrowed_stream([&](BorrowedStream& borrowed) {
    DeviceEnd end(memory, borrowed);
    use(&end);
  });
}

/// A piece whose source is on the host, or is being downloaded to it.
struct Fetched {
  CopyPlan plan;
  const std::byte* source = nullptr;
  int slot = 0;
};

void run_pipeline(const CopyPlan& plan, const Memory& dst, DeviceEnd* dst_end, const Memory& src,
                  DeviceEnd* src_end, Writing& writing) {
  for (DeviceEnd* end : {dst_end, src_end}) {
    // A copy of one piece need not reserve, because it allocates its staging before it writes.
    if (end != nullptr && size_of(plan) > piece_bytes(plan)) end->reserve(piece_bytes(plan));
  }
  const hostcopy::Machine machine = machine_for_pieces(plan);
  const auto fetch = [&](const CopyPlan& piece, int slot) -> Fetched {
    if (src_end == nullptr) return {piece, src.region.start.address, slot};
    const Split split = split_like_source(
        piece, converts_to_send(piece, piece.narrows() && src_end->can_convert(piece)));
    return {split.out, src_end->download(split, slot), slot};
  };
  const auto deliver = [&](const Fetched& piece) {
    if (src_end != nullptr) src_end->wait(piece.slot);
    if (dst_end != nullptr) {
      dst_end->upload(piece.plan, piece.source, piece.slot, machine, writing);
    } else {
      hostcopy::run(piece.plan, dst.region.start.address, piece.source, machine);
      writing.begin();
    }
  };

  std::deque<Fetched> fetched;
  int next_slot = 0;
  for_each_piece(plan, piece_bytes(plan), [&](const CopyPlan& piece) {
    if (fetched.size() == BorrowedStream::kSlots) {
      deliver(fetched.front());
      fetched.pop_front();
    }
    fetched.push_back(fetch(piece, next_slot));
    next_slot = (next_slot + 1) % BorrowedStream::kSlots;
  });
  for (const Fetched& piece : fetched) deliver(piece);
  for (int slot = 0; dst_end != nullptr && slot < BorrowedStream::kSlots; ++slot) {
    dst_end->wait(slot);
  }
}

}  // namespace

void copy_staged(const CopyPlan& plan, const Memory& dst, const Memory& src, Writing& writing) {
  with_end(dst, [&](DeviceEnd* dst_end) {
    with_end(src,
             [&](DeviceEnd* src_end) { run_pipeline(plan, dst, dst_end, src, src_end, writing); });
  });
}

void copy_between_peers(const CopyPlan& plan, const Memory& dst, const Memory& src,
                        Writing& writing) {
  with_end(dst, [&](DeviceEnd* dst_end) {
    with_end(src, [&](DeviceEnd* src_end) {
      for_each_piece(plan, piece_bytes(plan), [&](const CopyPlan& piece) {
        src_end->send(split_like_destination(piece, false, converts_to_receive(piece, true)),
                      *dst_end, writing);
      });
    });
  });
}

std::int64_t peer_staging_bytes(const CopyPlan& plan) {
  return plan.is_linear() ? 0 : 2 * std::min(piece_bytes(plan), size_of(plan));
}

std::int64_t staging_bytes(const CopyPlan& plan, const Memory& dst, const Memory& src) {
  const std::int64_t piece = std::min(piece_bytes(plan), size_of(plan));
  const std::int64_t host_slots = piece < size_of(plan) ? BorrowedStream::kSlots : 1;
  std::int64_t total = 0;
  for (const Memory* memory : {&dst, &src}) {
    if (is_on_host(*memory)) continue;
    const bool may_pack = !plan.is_linear() && has_copy_kernels(*memory);
    total += piece * (host_slots + (may_pack ? 1 : 0));
  }
  return total;
}

}  // namespace devferry::detail
