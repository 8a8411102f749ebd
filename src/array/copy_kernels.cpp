#include "array/copy_kernels.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <span>
#include <string_view>

#include "runtime/dialect.hpp"
#include "support/arithmetic.hpp"

// Extents and strides are arguments, not constants, so that ten kernels serve every layout.

namespace devferry::detail {
namespace {

// What fits the 1 KiB of arguments that every OpenCL device allows.
constexpr std::size_t kMaxKernelRank = 32;
constexpr std::int64_t kWidestWord = 16;
constexpr std::int64_t kTile = 32;
// Below this, most of a tile's threads would idle.
constexpr std::int64_t kMinTiledExtent = 16;
constexpr std::int64_t kBlockSize = 256;
// Enough to fill any GPU. The kernels loop over the rest.
constexpr std::int64_t kMaxBlocks = 65535;

/// `dv_loops` below. Axes are innermost first.
struct Loops {
  std::int64_t dst_offset = 0;
  std::int64_t src_offset = 0;
  std::int64_t count = 1;  ///< Of words, or of tiles.
  std::int64_t rank = 0;
  std::array<Axis, kMaxKernelRank> axes = {};
  std::array<Axis, 2> tile_axes = {};  ///< Along the destination's words, then the source's.
};

constexpr std::string_view kCommon = R"(
typedef struct { dv_i64 extent, dst, src; } dv_axis;
typedef struct {
  dv_i64 dst_offset, src_offset, count, rank;
  dv_axis axes[MAX_RANK];
  dv_axis tile_axes[2];
} dv_loops;

/* Takes the index along an axis off `rest`. GPUs divide 32-bit numbers several times faster. */
#define TAKE_INDEX(index, rest, extent) \
  dv_i64 index = rest; \
  rest = (rest | extent) >> 32 ? rest / extent : (dv_i64)((dv_u32)rest / (dv_u32)extent); \
  index -= rest * extent
#define ADD_OFFSETS(rest, first_axis) \
  for (int k = first_axis; k < loops.rank; ++k) { \
    TAKE_INDEX(index, rest, loops.axes[k].extent); \
    to += index * loops.axes[k].dst; \
    from += index * loops.axes[k].src; \
  }
#define STORE(offset) *(DV_GLOBAL word*)(dst + (offset))
#define LOAD(offset) *(DV_GLOBAL const word*)(src + (offset))
)";

constexpr std::string_view kGather = R"(
DV_KERNEL void dv_copy(DV_GLOBAL dv_u8* dst, DV_GLOBAL const dv_u8* src, const dv_loops loops) {
  for (dv_i64 i = DV_BLOCK_X * DV_BLOCK_DIM_X + DV_THREAD_X; i < loops.count;
       i += DV_GRID_DIM_X * DV_BLOCK_DIM_X) {
    dv_i64 to = loops.dst_offset, from = loops.src_offset, rest = i;
    ADD_OFFSETS(rest, 0)
    STORE(to) = LOAD(from);
  }
}
)";

// Reads along the source's words and writes along the destination's, so both are coalesced. The
// first two axes count tiles. The extra column keeps a column's words in different banks.
constexpr std::string_view kTranspose = R"(
DV_KERNEL void dv_copy(DV_GLOBAL dv_u8* dst, DV_GLOBAL const dv_u8* src, const dv_loops loops) {
  DV_SHARED word tile[TILE][TILE + 1];
  const dv_axis x = loops.tile_axes[0], y = loops.tile_axes[1];
  for (dv_i64 i = DV_BLOCK_X; i < loops.count; i += DV_GRID_DIM_X) {
    dv_i64 rest = i;
    TAKE_INDEX(tile_x, rest, loops.axes[0].extent);
    TAKE_INDEX(tile_y, rest, loops.axes[1].extent);
    dv_i64 to = loops.dst_offset + (tile_x * x.dst + tile_y * y.dst) * TILE;
    dv_i64 from = loops.src_offset + (tile_x * x.src + tile_y * y.src) * TILE;
    ADD_OFFSETS(rest, 2)
    const dv_i64 width = x.extent - tile_x * TILE, height = y.extent - tile_y * TILE;
    for (int t = (int)DV_THREAD_X; t < TILE * TILE; t += (int)DV_BLOCK_DIM_X) {
      const int ix = t / TILE, iy = t % TILE;
      if (ix < width && iy < height) tile[ix][iy] = LOAD(from + ix * x.src + iy * y.src);
    }
    DV_BARRIER();
    for (int t = (int)DV_THREAD_X; t < TILE * TILE; t += (int)DV_BLOCK_DIM_X) {
      const int ix = t % TILE, iy = t / TILE;
      if (ix < width && iy < height) STORE(to + ix * x.dst + iy * y.dst) = tile[ix][iy];
    }
    DV_BARRIER();
  }
}
)";

std::int64_t widest_word(const CopyPlan& plan, const Location& dst, const Location& src) {
  std::int64_t bits = kWidestWord | plan.run;
  for (const Location* side : {&dst, &src}) {
    bits |= side->offset | reinterpret_cast<std::intptr_t>(side->address);
  }
  for (const Axis& axis : plan.axes) bits |= axis.dst_stride | axis.src_stride;
  return bits & -bits;
}

}  // namespace

std::string copy_kernel_source(Language language, std::int64_t word, bool tiled) {
  return concat(dialect_prelude(language), "typedef dv_u", 8 * word, " word;\n#define MAX_RANK ",
                kMaxKernelRank, "\n#define TILE ", kTile, kCommon, tiled ? kTranspose : kGather);
}

KernelCopy::KernelCopy(const CopyPlan& plan, Location dst, Location src)
    : dst_(dst + plan.dst_offset),
      src_(src + plan.src_offset),
      word_(widest_word(plan, dst_, src_)),
      axes_(plan.axes),
      ordered_(plan.is_ordered()) {
  if (plan.run > word_ || axes_.empty()) axes_.push_back({plan.run / word_, word_, word_});

  const Axis inner = axes_.back();
  Axis* across = std::find_if(axes_.begin(), axes_.end() - 1, [&](const Axis& axis) {
    return std::abs(axis.src_stride) == word_ && axis.extent >= kMinTiledExtent;
  });
  tiled_ = !ordered_ && across != axes_.end() - 1 && inner.extent >= kMinTiledExtent &&
           std::abs(inner.src_stride) > word_;
  if (tiled_) std::rotate(across, across + 1, axes_.end() - 1);
}

std::string KernelCopy::describe() const {
  return concat(tiled_ ? "tiled transpose" : "gather/scatter", " of ", word_, "-byte words");
}

std::shared_ptr<Function> KernelCopy::function(DeviceState& device) const {
  return device.builtin_function(describe(), "dv_copy", [&] {
    return copy_kernel_source(device.info().language, word_, tiled_);
  });
}

void KernelCopy::enqueue(Stream& stream, Function& function) const {
  Loops loops;
  Axes outer = axes_;
  for (; !outer.empty() && std::cmp_less(loops.rank, kMaxKernelRank); outer.pop_back()) {
    Axis axis = outer.back();
    if (tiled_ && loops.rank < 2) {
      loops.tile_axes.at(loops.rank) = axis;
      axis.extent = ceil_div(axis.extent, kTile);
    }
    loops.axes.at(loops.rank++) = axis;
    loops.count *= axis.extent;
  }

  const std::array<Argument, 3> arguments{
      {{.memory = dst_}, {.memory = src_}, {.value = std::as_bytes(std::span(&loops, 1))}}};
  Launch launch{.arguments = arguments};
  if (!ordered_) {  // Else a single thread writes everything, in loop order.
    launch.block[0] = std::min(kBlockSize, function.max_block_size());
    launch.grid[0] = std::min(kMaxBlocks, ceil_div(loops.count, tiled_ ? 1 : launch.block[0]));
  }
  for_each_index(outer, [&](std::int64_t dst_offset, std::int64_t src_offset) {
    loops.dst_offset = dst_.offset + dst_offset;
    loops.src_offset = src_.offset + src_offset;
    stream.launch(function, launch);
  });
}

}  // namespace devferry::detail
