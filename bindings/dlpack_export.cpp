#include <algorithm>
#include <stdexcept>
#include <unordered_set>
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
#include "support/fork.hpp"

namespace devferry::python {
namespace {

/// Nothing outside the default context of a SYCL device.
std::optional<dlpack::DeviceId> one_api_id(const Device& device) {
  const auto id = is_sycl(device) ? detail::sycl::dlpack_id(device) : std::nullopt;
  return id ? std::optional(dlpack::DeviceId{dlpack::kOneApi, *id}) : std::nullopt;
}

/// Nothing where DLPack has no name for the memory.
std::optional<dlpack::DeviceId> device_id(const Buffer& buffer) {
  if (is_cuda(buffer.device())) {
    if (buffer.kind() == MemoryKind::Host) return dlpack::DeviceId{dlpack::kCudaHost};
    if (buffer.host_accessible()) return dlpack::DeviceId{dlpack::kCudaManaged};
    return dlpack::DeviceId{dlpack::kCuda, buffer.device().state().info().index};
  }
  if (buffer.host_accessible()) return dlpack::DeviceId{};
  if (is_sycl(buffer.device())) return one_api_id(buffer.device());
  if (buffer.device().backend() != "opencl") return std::nullopt;
  return dlpack::DeviceId{dlpack::kOpenCl, buffer.device().state().info().index};
}

dlpack::DeviceId require_device_id(const Buffer& buffer) {
  const std::optional<dlpack::DeviceId> id = device_id(buffer);
  if (!id) {
    fail<BufferError>("DLPack cannot describe memory of ", buffer.device().spec(),
                      is_sycl(buffer.device()) ? " outside its default context" : "");
  }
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

/// Numbers an export, and tells by that number whether it still exists. When PyTorch fails to make
/// a tensor, it calls the deleter but leaves the capsule unused, which would call it again.
class Ticket {
 public:
  Ticket() {
    const std::scoped_lock lock(live().mutex);
    number_ = ++live().last;
    live().numbers.insert(number_);
  }
  ~Ticket() {
    const std::scoped_lock lock(live().mutex);
    live().numbers.erase(number_);
  }
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;

  void* number() const { return reinterpret_cast<void*>(number_); }

  static bool exists(void* number) {
    const std::scoped_lock lock(live().mutex);
    return live().numbers.contains(reinterpret_cast<std::uintptr_t>(number));
  }

 private:
  struct Live {
    detail::Mutex mutex;
    std::uintptr_t last = 0;
    std::unordered_set<std::uintptr_t> numbers;
  };

  static Live& live() {
    static Live& instance = *new Live;
    return instance;
  }

  std::uintptr_t number_ = 0;
};

/// Everything that a capsule points to. It holds no Python object, so any thread may delete it.
template <class Managed>
struct Export {
  explicit Export(const Array& array) : buffer(array.buffer()), shape(array.layout().shape()) {}

  Buffer buffer;
  Dims shape;
  Dims strides;
  Managed managed = {};
  Ticket ticket;
};

template <class Managed>
nb::object make_capsule(const Array& array, dlpack::DeviceId device, std::uint64_t flags) {
  const Layout& layout = array.layout();
  auto held = std::make_unique<Export<Managed>>(array);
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
    if (!Ticket::exists(PyCapsule_GetContext(self))) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kName));
    unused->deleter(unused);
  }));
  PyCapsule_SetContext(capsule.ptr(), held.release()->ticket.number());
  return capsule;
}

Dims to_pair(nb::handle value, const char* what) {
  Dims pair = to_dims(value, what);
  if (pair.size() != 2) fail<TypeError>(what, " must be a pair of integers, not ", printed(value));
  return pair;
}

/// The device that the consumer is told. Memory that the host can reach has more than one name.
dlpack::DeviceId choose_device_id(const Buffer& buffer, nb::handle dl_device) {
  if (dl_device.is_none()) return require_device_id(buffer);
  const Dims wanted = to_pair(dl_device, "dl_device");
  for (const std::optional<dlpack::DeviceId>& id :
       {device_id(buffer), one_api_id(buffer.device()), std::optional(dlpack::DeviceId{})}) {
    if (id && wanted == Dims{id->type, id->index}) return *id;
  }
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
  const dlpack::DeviceId device = choose_device_id(array.buffer(), dl_device);
  const bool for_host = device.type == dlpack::kCpu;
  const bool download = for_host && !array.buffer().host_accessible();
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
