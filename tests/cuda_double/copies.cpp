// Transfers and fills. An asynchronous one touches even pageable memory only when it runs.

#include <algorithm>
#include <cstring>

#include "driver.hpp"
#include "memory.hpp"
#include "streams.hpp"

namespace cuda_double {
namespace {

/// For copies within a device, the real driver guarantees only pitches like those that
/// `cuMemAllocPitch` returns.
constexpr std::size_t kPitchAlignment = 512;

/// The real driver stages a transfer from pageable memory up to this size without waiting.
constexpr std::size_t kStagedBytes = std::size_t{64} << 10;

struct Box {
  std::size_t width = 0;
  std::size_t height = 1;
  std::size_t depth = 1;

  std::size_t rows() const { return height * depth; }
};

struct Side {
  std::byte* start = nullptr;
  std::size_t row_pitch = 0;
  std::size_t slice_pitch = 0;
  std::shared_ptr<Allocation> block = find_allocation(start);

  std::byte* row(const Box& box, std::size_t index) const {
    return start + (index / box.height * slice_pitch) + (index % box.height * row_pitch);
  }
  std::byte* end(const Box& box) const { return row(box, box.rows() - 1) + box.width; }
  bool on_device() const { return block != nullptr && block->kind() != Allocation::Kind::Pinned; }

  void expose(const Box& box, bool exposed) const {
    if (block != nullptr) block->expose(start, end(box) - start, exposed);
  }
};

void check_bounds(const Side& side, const Box& box) {
  require(box.width > 0 && box.rows() > 0, CUDA_ERROR_INVALID_VALUE, "zero bytes");
  require(side.start != nullptr, CUDA_ERROR_INVALID_VALUE, "a null address");
  require(side.block == nullptr || side.end(box) <= side.block->start() + side.block->size(),
          CUDA_ERROR_INVALID_VALUE, "runs past the end of its allocation");
}

/// Whether any row of `a` overlaps a row of `b`. The rows of each side are in ascending order, so
/// one pass over both is enough, as in a merge.
bool overlap(const Side& a, const Side& b, const Box& box) {
  for (std::size_t i = 0, j = 0; i < box.rows() && j < box.rows();) {
    if (a.row(box, i) + box.width <= b.row(box, j)) {
      ++i;
    } else if (b.row(box, j) + box.width <= a.row(box, i)) {
      ++j;
    } else {
      return true;
    }
  }
  return false;
}

const char* place_of(const Side& side) {
  if (side.on_device()) return "device";
  return side.block != nullptr ? "pinned" : "pageable";
}

/// Whether the real driver would finish this "asynchronous" transfer before it returns.
bool blocks_the_host(const Side& dst, const Side& src, std::size_t bytes) {
  if (dst.block == nullptr || (!dst.on_device() && !src.on_device())) return true;
  return src.block == nullptr && bytes > kStagedBytes;
}

void check_access(const Side& side, int wanted) {
  require(side.block == nullptr || (side.block->access() & wanted) != 0, CUDA_ERROR_INVALID_VALUE,
          "the mapping does not allow this access");
}

void check_copy(const Side& dst, const Side& src, const Box& box) {
  check_access(dst, PROT_WRITE);
  check_access(src, PROT_READ);
  check_bounds(dst, box);
  check_bounds(src, box);
  require(!overlap(dst, src, box), CUDA_ERROR_INVALID_VALUE, "source and destination overlap");
}

/// The command keeps `staging` alive.
void enqueue_copy(const Side& dst, const Side& src, const Box& box,
                  const std::shared_ptr<Stream>& stream,
                  const std::shared_ptr<void>& staging = nullptr) {
  std::shared_ptr<void> in_flight;
  if (!stream->captured) {
    tally(std::string("bytes_") + place_of(src) + "_to_" + place_of(dst),
          static_cast<std::int64_t>(box.width * box.rows()));
    in_flight = start_transfer();
  }
  submit(stream, {dst.block, src.block}, [dst, src, box, in_flight, staging] {
    dst.expose(box, true);
    src.expose(box, true);
    for (std::size_t i = 0; i < box.rows(); ++i) {
      std::memcpy(dst.row(box, i), src.row(box, i), box.width);
    }
    dst.expose(box, false);
    src.expose(box, false);
  });
}

void submit_copy(const Side& dst, const Side& src, const Box& box, CUstream handle) {
  const auto stream = current_stream(handle);
  check_copy(dst, src, box);
  if (!stream->captured && blocks_the_host(dst, src, box.width * box.rows())) count_host_wait();
  enqueue_copy(dst, src, box, stream);
}

/// Waits no longer than the real driver promises to: not at all within a device, and for a
/// pageable source only until it has been staged.
void copy_synchronously(const Side& dst, const Side& src, std::size_t size) {
  const auto stream = current_stream(nullptr);
  check_copy(dst, src, {size});
  if (dst.on_device() && src.on_device()) {
    enqueue_copy(dst, src, {size}, stream);
    return;
  }
  count_host_wait();
  drain(stream);
  if (dst.on_device() && src.block == nullptr) {
    const auto staging = std::make_shared<std::vector<std::byte>>(src.start, src.start + size);
    enqueue_copy(dst, {staging->data()}, {size}, stream, staging);
  } else {
    enqueue_copy(dst, src, {size}, stream);
    drain(stream);
  }
}

/// An operand that the function's name calls device memory. Pinned memory is mapped, so it is too.
Side device_side(CUdeviceptr address) {
  Side side{to_pointer(address)};
  require(side.block != nullptr, CUDA_ERROR_INVALID_VALUE, "not a device address");
  return side;
}

Side host_side(const void* address) { return {to_pointer(reinterpret_cast<CUdeviceptr>(address))}; }

void submit_fill(const Side& side, unsigned char value, std::size_t size,
                 const std::shared_ptr<Stream>& stream) {
  require(side.block != nullptr && side.block->is_reachable_from(*stream->context),
          CUDA_ERROR_INVALID_VALUE, "not memory of this context");
  check_access(side, PROT_WRITE);
  check_bounds(side, {size});
  submit(stream, {side.block}, [side, value, size] {
    side.expose({size}, true);
    std::memset(side.start, value, size);
    side.expose({size}, false);
  });
}

/// One side of a `CUDA_MEMCPY2D` or `CUDA_MEMCPY3D`.
struct PitchedSide {
  CUmemorytype type;
  const void* host;
  CUdeviceptr device;
  std::size_t pitch;
  std::size_t x;
  std::size_t y;
  std::size_t z = 0;
  std::size_t slice_rows = 0;
};

Side resolve(const PitchedSide& given, const Box& box) {
  require(given.type == CU_MEMORYTYPE_HOST || given.type == CU_MEMORYTYPE_DEVICE ||
              given.type == CU_MEMORYTYPE_UNIFIED,
          CUDA_ERROR_INVALID_VALUE, "unknown memory type");
  require(given.pitch >= box.width + given.x, CUDA_ERROR_INVALID_VALUE, "a pitch below the width");
  require(given.pitch <= static_cast<std::size_t>(setting("MAX_PITCH", kMaxPitch)),
          CUDA_ERROR_INVALID_VALUE, "a pitch above the maximum");
  const bool host = given.type == CU_MEMORYTYPE_HOST;
  std::byte* base = to_pointer(host ? reinterpret_cast<CUdeviceptr>(given.host) : given.device);
  const std::size_t slice_pitch = given.pitch * given.slice_rows;
  Side side{base + (given.z * slice_pitch) + (given.y * given.pitch) + given.x, given.pitch,
            slice_pitch};
  const bool device_only = side.block != nullptr && side.block->kind() == Allocation::Kind::Device;
  require(host ? !device_only : side.block != nullptr, CUDA_ERROR_INVALID_VALUE,
          "the address is not of the stated memory type");
  require(!device_only || side.block->is_reachable_from(current_context()),
          CUDA_ERROR_INVALID_VALUE, "a pitched copy of another device's memory");
  return side;
}

void submit_pitched(const PitchedSide& to, const PitchedSide& from, const Box& box,
                    CUstream handle) {
  const Side dst = resolve(to, box);
  const Side src = resolve(from, box);
  require(!dst.on_device() || !src.on_device() || (to.pitch | from.pitch) % kPitchAlignment == 0,
          CUDA_ERROR_INVALID_VALUE, "a pitch within a device that cuMemAllocPitch would not give");
  submit_copy(dst, src, box, handle);
}

}  // namespace
}  // namespace cuda_double

using namespace cuda_double;

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream) {
  return enter(__func__,
               [&] { submit_copy({to_pointer(dst)}, {to_pointer(src)}, {size}, stream); });
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr dst, const void* src, size_t size, CUstream stream) {
  return enter(__func__, [&] { submit_copy(device_side(dst), host_side(src), {size}, stream); });
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr dst, const void* src, size_t size) {
  return enter(__func__, [&] { copy_synchronously(device_side(dst), host_side(src), size); });
}

CUresult cuMemcpyDtoHAsync_v2(void* dst, CUdeviceptr src, size_t size, CUstream stream) {
  return enter(__func__, [&] { submit_copy(host_side(dst), device_side(src), {size}, stream); });
}

CUresult cuMemcpyDtoH_v2(void* dst, CUdeviceptr src, size_t size) {
  return enter(__func__, [&] { copy_synchronously(host_side(dst), device_side(src), size); });
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream) {
  return enter(__func__, [&] { submit_copy(device_side(dst), device_side(src), {size}, stream); });
}

CUresult cuMemcpyDtoD_v2(CUdeviceptr dst, CUdeviceptr src, size_t size) {
  return enter(__func__, [&] { copy_synchronously(device_side(dst), device_side(src), size); });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext dst_context, CUdeviceptr src,
                           CUcontext src_context, size_t size, CUstream stream) {
  return enter(__func__, [&] {
    const Side to{to_pointer(dst)};
    const Side from{to_pointer(src)};
    require(to.on_device() && &to.block->owner() == &context_of(dst_context) && from.on_device() &&
                &from.block->owner() == &context_of(src_context),
            CUDA_ERROR_INVALID_VALUE, "the memory is not of the stated context");
    submit_copy(to, from, {size}, stream);
  });
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D* copy, CUstream stream) {
  return enter(__func__, [&] {
    const CUDA_MEMCPY2D& c = *copy;
    submit_pitched({c.dstMemoryType, c.dstHost, c.dstDevice, c.dstPitch, c.dstXInBytes, c.dstY},
                   {c.srcMemoryType, c.srcHost, c.srcDevice, c.srcPitch, c.srcXInBytes, c.srcY},
                   {c.WidthInBytes, c.Height}, stream);
  });
}

CUresult cuMemcpy3DAsync_v2(const CUDA_MEMCPY3D* copy, CUstream stream) {
  return enter(__func__, [&] {
    const CUDA_MEMCPY3D& c = *copy;
    require(c.srcLOD == 0 && c.dstLOD == 0 && c.reserved0 == nullptr && c.reserved1 == nullptr,
            CUDA_ERROR_INVALID_VALUE, "reserved fields must be 0");
    require(c.srcHeight >= c.Height + c.srcY && c.dstHeight >= c.Height + c.dstY,
            CUDA_ERROR_INVALID_VALUE, "a slice with fewer rows than the copy");
    submit_pitched({c.dstMemoryType, c.dstHost, c.dstDevice, c.dstPitch, c.dstXInBytes, c.dstY,
                    c.dstZ, c.dstHeight},
                   {c.srcMemoryType, c.srcHost, c.srcDevice, c.srcPitch, c.srcXInBytes, c.srcY,
                    c.srcZ, c.srcHeight},
                   {c.WidthInBytes, c.Height, c.Depth}, stream);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) {
  return enter(__func__,
               [&] { submit_fill({to_pointer(address)}, value, size, current_stream(stream)); });
}

// Despite its name, this waits only for a fill of pinned memory.
CUresult cuMemsetD8_v2(CUdeviceptr address, unsigned char value, size_t size) {
  return enter(__func__, [&] {
    const auto stream = current_stream(nullptr);
    const Side side{to_pointer(address)};
    submit_fill(side, value, size, stream);
    if (side.on_device()) return;
    count_host_wait();
    drain(stream);
  });
}
