#include <algorithm>
#include <stdexcept>
#include <utility>

#include "arguments.hpp"
#include "array/assignment.hpp"
#include "backends/sycl/exchange.hpp"
#include "cuda.hpp"
#include "dlpack.hpp"
#include "dlpack_abi.hpp"
#include "exporting.hpp"
#include "runtime/device_state.hpp"
#include "runtime/memory.hpp"
#include "runtime/registry.hpp"

namespace devferry::python {
namespace {

/// Nothing where DLPack has no name for the memory.
std::optional<dlpack::DeviceId> device_id(const Buffer& buffer) {
  if (is_cuda(buffer.device())) {
    if (buffer.kind() == MemoryKind::Host) return dlpack::DeviceId{dlpack::kCudaHost};
    if (buffer.host_accessible()) return dlpack::DeviceId{dlpack::kCudaManaged};
    return dlpack::DeviceId{dlpack::kCuda, buffer.device().state().info().index};
  }
  if (buffer.host_accessible()) return dlpack::DeviceId{};
  if (is_sycl(buffer.device())) {
    const std::optional<std::int32_t> id = detail::sycl::dlpack_id(buffer.device());
    return id ? std::optional(dlpack::DeviceId{dlpack::kOneApi, *id}) : std::nullopt;
  }
  if (buffer.device().backend() != "opencl") return std::nullopt;
  return dlpack::DeviceId{dlpack::kOpenCl, buffer.device().state().info().index};
}

dlpack::DeviceId require_device_id(const Buffer& buffer) {
  const std::optional<dlpack::DeviceId> id = device_id(buffer);
  if (!id) fail<BufferError>("DLPack cannot describe memory of ", buffer.device().spec());
  return *id;
}

dlpack::DataType data_type(const DType& dtype) {
  const auto* known = std::ranges::find(dlpack::kTypes, dtype.name(), &dlpack::NamedType::name);
  if (known == dlpack::kTypes.end()) fail<BufferError>("DLPack has no type for ", dtype.name());
  return known->type;
}

/// Why consumers cannot be given the array as it is, or null if they can.
const char* obstacle(const Array& array) {
  if (!array.dtype().is_native()) return "its byte order is not the host's";
  const Layout& layout = array.layout();
  for (std::size_t i = 0; i < layout.rank() && layout.size() > 0; ++i) {
    if (layout.shape()[i] == 1) continue;
    if (layout.strides()[i] < 0) return "it has a negative stride, on which some consumers abort";
    if (layout.strides()[i] % layout.itemsize() != 0) return "its strides are not whole elements";
  }
  return nullptr;
}

/// Everything that a capsule points to. It holds no Python object, so any thread may delete it.
template <class Managed>
struct Export {
  Buffer buffer;
  Dims shape;
  Dims strides = {};
  Managed managed = {};
};

template <class Managed>
nb::object make_capsule(const Array& array, dlpack::DeviceId device, std::uint64_t flags) {
  const Layout& layout = array.layout();
  auto held = std::make_unique<Export<Managed>>(Export<Managed>{array.buffer(), layout.shape()});
  for (const std::int64_t stride : layout.strides()) {
    // A negative one can be left only on an axis where it is never used.
    held->strides.push_back(std::abs(stride) / layout.itemsize());
  }

  dlpack::Tensor& tensor = held->managed.tensor;
  tensor = {nullptr,
            device,
            static_cast<std::int32_t>(layout.rank()),
            data_type(array.dtype()),
            held->shape.data(),
            held->strides.data()};
  if (layout.size() > 0) {
    const detail::Location first = array.buffer().memory()->region.start + layout.offset();
    const bool by_handle = tensor.device.type == dlpack::kOpenCl;
    tensor.data = by_handle ? first.handle : first.address;
    tensor.byte_offset = by_handle ? first.offset : 0;
  }
  if constexpr (std::is_same_v<Managed, dlpack::VersionedTensor>) held->managed.flags = flags;
  held->managed.context = held.get();
  held->managed.deleter = [](Managed* self) {
    delete static_cast<Export<Managed>*>(self->context);
  };

  nb::object capsule = checked(PyCapsule_New(&held->managed, Managed::kName, [](PyObject* self) {
    if (PyCapsule_IsValid(self, Managed::kName) == 0) return;  // A consumer has taken it.
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kName));
    unused->deleter(unused);
  }));
  std::ignore = held.release();
  return capsule;
}

Dims to_pair(nb::handle value, const char* what) {
  Dims pair = to_dims(value, what);
  if (pair.size() != 2) fail<TypeError>(what, " must be a pair of integers, not ", printed(value));
  return pair;
}

/// Whether the consumer asks for plain host memory, which DLPack does not call this.
bool asks_for_host(const Buffer& buffer, nb::handle dl_device) {
  if (dl_device.is_none()) return false;
  const Dims wanted = to_pair(dl_device, "dl_device");
  const std::optional<dlpack::DeviceId> own = device_id(buffer);
  if (own && wanted == Dims{own->type, own->index}) return false;
  if (wanted == Dims{dlpack::kCpu, 0}) return true;
  fail<BufferError>("cannot export memory of ", buffer.device().spec(), " to DLPack device ",
                    wanted);
}

Array native_copy(const Array& array, const Device& device, MemoryKind kind) {
  const Layout layout = array.layout().compacted(Order::Keep);
  Array fresh(detail::allocate_buffer(device, layout.nbytes(), kind), array.dtype().native(),
              layout);
  detail::initialize(fresh, array, std::nullopt);
  return fresh;
}

}  // namespace

nb::tuple dlpack_device(const Buffer& buffer) {
  const dlpack::DeviceId id = require_device_id(buffer);
  return nb::make_tuple(id.type, id.index);
}

nb::object export_dlpack(const Array& array, nb::handle stream, nb::handle max_version,
                         nb::handle dl_device, nb::handle copy) {
  const bool versioned = !max_version.is_none() && to_pair(max_version, "max_version")[0] >= 1;
  const bool for_host = asks_for_host(array.buffer(), dl_device);
  const bool download = for_host && !array.buffer().host_accessible();
  const dlpack::DeviceId device = for_host ? dlpack::DeviceId{} : require_device_id(array.buffer());
  const bool has_streams = is_cuda(array.device()) && !for_host;
  data_type(array.dtype());
  if (!stream.is_none() && !has_streams) {
    // This is how MPI asks, and it would go on to treat a `cl_mem` as an address.
    fail<BufferError>("__dlpack__: memory of ", array.device().spec(),
                      " has no streams, so stream must be None, not ", printed(stream));
  }

  const char* reason = download ? "it is not in host memory" : obstacle(array);
  const bool wants_copy = !copy.is_none() && static_cast<bool>(nb::bool_(copy));
  if (reason != nullptr && !copy.is_none() && !wants_copy) {
    fail<BufferError>("__dlpack__: this array needs a copy, which copy=False forbids: ", reason);
  }
  const bool copies = wants_copy || reason != nullptr;
  const Array exported = !copies ? array : without_gil([&] {
    return download ? native_copy(array, detail::cpu_device(), MemoryKind::Device)
                    : native_copy(array, array.device(), array.buffer().kind());
  });
  if (has_streams) {
    order_cuda_export(exported, stream);
  } else {
    wait_for_export(exported);
  }

  const bool readonly = exported.buffer().readonly();
  if (versioned) {
    return make_capsule<dlpack::VersionedTensor>(
        exported, device, (readonly ? dlpack::kReadOnly : 0) | (copies ? dlpack::kCopied : 0));
  }
  if (readonly) fail<BufferError>("__dlpack__: read-only memory needs max_version=(1, 0) or later");
  return make_capsule<dlpack::LegacyTensor>(exported, device, 0);
}

}  // namespace devferry::python
