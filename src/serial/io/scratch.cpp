#include "serial/io/scratch.hpp"

#include <algorithm>
#include <array>
#include <exception>
#include <utility>

#include "array/route.hpp"
#include "runtime/device_state.hpp"
#include "runtime/queue_state.hpp"
#include "runtime/registry.hpp"

namespace devferry::detail {
namespace {

/// Keeps the scratch memory of a few threads between calls. Fresh huge pages must be cleared, and
/// in a virtual machine each can take longer than the request that it serves.
BlockCache& idle_scratch() {
  static const auto& cache = *new std::shared_ptr(
      cpu_device().state().make_cache(MemoryKind::Device, {.held = 48 * kMiB}));
  return *cache;
}

}  // namespace

/// A queue over a borrowed stream, and the chunks in that stream's slots.
class Scratch::Lane {
 public:
  explicit Lane(const Device& device)
      : device_(device),
        borrowed_(device.state().borrow_stream()),
        queue_(QueueState::create(device, {std::shared_ptr<void>(), &borrowed_->stream()},
                                  QueueState::Sharing::Private)) {}

  ~Lane() {
    try {
      queue_.synchronize();
      device_.state().give_back(std::move(borrowed_));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first failure says more.
    }
  }

  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;

  bool serves(const Device& device) const { return &device.state() == &device_.state(); }

  void pass(std::int64_t nbytes, const std::function<void(const Slot&)>& start,
            std::function<void(std::byte*)> finish) {
    const int slot = std::exchange(next_slot_, (next_slot_ + 1) % BorrowedStream::kSlots);
    InFlight& chunk = chunks_.at(slot);
    complete(chunk);
    nbytes = std::max(nbytes, kChunkBytes);
    // Growing the staging uses the stream, which the queue's feeder must not be doing.
    if (nbytes > borrowed_->host_staging_bytes(slot)) queue_.synchronize();
    std::byte* bytes = borrowed_->host_staging(slot, nbytes).address;
    start({bytes, queue_});
    chunk = {bytes, queue_.state().newest_task(), std::move(finish)};
  }

  void flush() {
    for (int i = 0; i < BorrowedStream::kSlots; ++i) {
      complete(chunks_.at((next_slot_ + i) % BorrowedStream::kSlots));
    }
  }

 private:
  struct InFlight {
    std::byte* bytes = nullptr;
    std::shared_ptr<Task> transferred;
    std::function<void(std::byte*)> finish;
  };

  void complete(InFlight& slot) {
    const InFlight chunk = std::exchange(slot, {});
    if (chunk.transferred) chunk.transferred->finish();
    queue_.state().throw_any_failure();
    if (chunk.finish) chunk.finish(chunk.bytes);
  }

  Device device_;
  std::unique_ptr<BorrowedStream> borrowed_;
  Queue queue_;
  std::array<InFlight, BorrowedStream::kSlots> chunks_;
  int next_slot_ = 0;
};

bool is_staged_on_device(const Buffer& operand) {
  return !is_on_host(*operand.memory()) && operand.device().state().info().stages_pageable;
}

Scratch::Scratch() = default;
Scratch::~Scratch() = default;

std::byte* Scratch::reserve(std::int64_t nbytes) {
  if (nbytes <= nbytes_) return region_.start.address;
  nbytes_ = 0;
  region_ = {};
  // With few sizes, more blocks are reused. Only the pages that are touched take memory.
  if (nbytes >= kChunkBytes / 2) nbytes = round_up(std::max(nbytes, 3 * kChunkBytes), kChunkBytes);
  region_ = idle_scratch().lend(
      {.nbytes = nbytes, .exactly = nbytes >= kChunkBytes, .is_temporary = true});
  nbytes_ = nbytes;
  return region_.start.address;
}

void Scratch::pass(std::int64_t nbytes, const Buffer& operand,
                   const std::function<void(const Slot&)>& start,
                   std::function<void(std::byte*)> finish) {
  const Device& device = operand.device();
  if (!is_staged_on_device(operand)) {
    std::byte* bytes = reserve(nbytes);
    start({bytes});
    if (finish) finish(bytes);
    return;
  }
  const auto known =
      std::ranges::find_if(lanes_, [&](const auto& lane) { return lane->serves(device); });
  Lane& lane =
      known != lanes_.end() ? **known : *lanes_.emplace_back(std::make_unique<Lane>(device));
  lane.pass(nbytes, start, std::move(finish));
}

void Scratch::flush() {
  for (const std::unique_ptr<Lane>& lane : lanes_) lane->flush();
}

}  // namespace devferry::detail
