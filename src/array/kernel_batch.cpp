#include "array/kernel_batch.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <tuple>
#include <utility>

#include "array/copy_kernel_batch_source.hpp"
#include "devferry/copy.hpp"
#include "runtime/device_state.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {
namespace {

/// A kernel takes the scratch and either one memory or many, so that there are only two kernels.
constexpr std::size_t kManyMemories = 63;

std::size_t parameters_for(std::size_t memories) { return memories <= 1 ? 1 : kManyMemories; }

/// Where a copy starts, as the kernel finds it.
struct Place {
  std::uint32_t memory = 0;
  std::int64_t offset = 0;
};

/// Finds or appends the argument through which a kernel reaches `side`. All memory without a handle
/// is reached from one address.
Place place_in(std::vector<Location>& memories, const KernelBatch::Side& side) {
  if (!side) return {};
  auto found = std::ranges::find(memories, side->handle, &Location::handle);
  if (found == memories.end()) found = memories.insert(found, *side);
  const auto distance = reinterpret_cast<std::intptr_t>(side->address) -
                        reinterpret_cast<std::intptr_t>(found->address);
  return {static_cast<std::uint32_t>(found - memories.begin()) + 1,
          side->handle != nullptr ? side->offset : distance};
}

Location first_run(const KernelBatch::Side& side, std::int64_t offset) {
  return side ? *side + offset : Location{.offset = offset};
}

auto sort_key(const std::optional<Conversion>& conversion) {
  const Conversion types = conversion.value_or(Conversion{});
  return std::tuple(conversion.has_value(), types.dst.type, types.dst.swapped, types.src.type,
                    types.src.swapped);
}

}  // namespace

bool KernelBatch::takes(const CopyPlan& plan, Location dst, Location src) {
  if (plan.is_ordered() || plan.axes.size() >= BatchedCopy::kCapacity) return false;
  return !plan.conversion ||
         !choose_gather_kernel(plan, dst + plan.dst_offset, src + plan.src_offset)
              .form.is_misaligned;
}

void KernelBatch::add(const CopyPlan& plan, const Side& dst, const Side& src) {
  pieces_.push_back(
      {choose_gather_kernel(plan, first_run(dst, plan.dst_offset), first_run(src, plan.src_offset)),
       dst, src, plan.dst_offset, plan.src_offset});
}

Buffer KernelBatch::build(const Device& device) {
  std::ranges::stable_sort(
      pieces_, {}, [](const Piece& piece) { return sort_key(piece.choice.form.conversion); });
  std::vector<BatchedBlock> blocks;
  std::vector<BatchedCopy> copies;
  for (const Piece& piece : std::exchange(pieces_, {})) {
    const CopyKernelForm& form = piece.choice.form;
    if (launches_.empty() || launches_.back().conversion != form.conversion ||
        launches_.back().memories.size() + 2 > kManyMemories) {
      launches_.push_back({.conversion = form.conversion,
                           .first_block = static_cast<std::uint32_t>(blocks.size())});
    }
    OneLaunch& launch = launches_.back();
    const Place to = place_in(launch.memories, piece.dst);
    const Place from = place_in(launch.memories, piece.src);
    BatchedCopy copy{to.offset + piece.dst_offset, from.offset + piece.src_offset, to.memory,
                     from.memory, static_cast<std::uint32_t>(form.word)};
    for (const Axis& axis : piece.choice.rest) copy.loops.at(copy.end++) = to_loop(axis);
    const std::int64_t words = index_count(piece.choice.rest);
    for (std::int64_t first = 0; first < words; first += BatchedBlock::kMaxWords) {
      blocks.push_back(
          {copies.size(), static_cast<std::uint32_t>(first),
           static_cast<std::uint32_t>(std::min(first + BatchedBlock::kMaxWords, words) - 1)});
      ++launch.blocks;
    }
    copies.push_back(copy);
  }

  DeviceState& state = device.state();
  for (OneLaunch& launch : launches_) {
    const BatchKernelForm form{
        launch.conversion, static_cast<std::int64_t>(parameters_for(launch.memories.size())) + 1};
    launch.function = state.builtin_function(form.describe(), "dv_copy",
                                             [&] { return form.source(*state.info().dialect); });
  }
  // A CPU runs a block's threads one after another, and one thread's loop is faster than that.
  block_size_ = state.info().is_gpu ? kCopyBlockSize : 1;

  // The blocks come first, and name their copies by offset.
  const std::size_t blocks_bytes = blocks.size() * sizeof(BatchedBlock);
  std::vector<std::byte> bytes(blocks_bytes + (copies.size() * sizeof(BatchedCopy)));
  for (BatchedBlock& block : blocks) block.copy = blocks_bytes + (block.copy * sizeof(BatchedCopy));
  std::memcpy(bytes.data(), blocks.data(), blocks_bytes);
  std::memcpy(bytes.data() + blocks_bytes, copies.data(), bytes.size() - blocks_bytes);
  Buffer table = allocate_buffer(device, std::ssize(bytes), MemoryKind::Device);
  copy(table, Buffer::wrap(std::span(bytes)));
  table_ = table.memory()->region.start;
  return table;
}

void KernelBatch::enqueue(Stream& stream, const std::optional<Location>& scratch,
                          Writing& writing) const {
  for (const OneLaunch& launch : launches_) {
    std::vector<Argument> arguments = {{.value = std::as_bytes(std::span(&launch.first_block, 1))},
                                       {.memory = table_},
                                       {.memory = scratch.value_or(table_)}};
    for (std::size_t i = 0; i < parameters_for(launch.memories.size()); ++i) {
      arguments.push_back({.memory = i < launch.memories.size() ? launch.memories[i] : table_});
    }
    stream.launch(*launch.function,
                  {.grid = {launch.blocks, 1, 1},
                   .block = {std::min(block_size_, launch.function->max_block_size()), 1, 1},
                   .arguments = arguments});
    writing.begin();
  }
}

}  // namespace devferry::detail
