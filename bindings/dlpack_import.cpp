#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>

#include "arguments.hpp"
#include "backends/cuda/exchange.hpp"
#include "backends/sycl/exchange.hpp"
#include "dlpack.hpp"
#include "dlpack_abi.hpp"
#include "runtime/memory.hpp"
#include "runtime/registry.hpp"
#include "support/arithmetic.hpp"
#include "sycl.hpp"

namespace devferry::python {
namespace {

bool has_cuda_streams(std::int64_t device_type) {
  return device_type == dlpack::kCuda || device_type == dlpack::kCudaManaged;
}

Device cuda_device(std::int64_t index) { return Device(concat("cuda:", index)); }

std::int64_t device_type_of(nb::handle object) {
  if (!nb::hasattr(object, "__dlpack_device__") || PyType_Check(object.ptr())) return dlpack::kCpu;
  return to_integer(object.attr("__dlpack_device__")()[0], "a DLPack device type");
}

nb::object request_capsule(nb::handle object, bool allow_copy) {
  if (PyCapsule_CheckExact(object.ptr())) return nb::borrow(object);
  if (!nb::hasattr(object, "__dlpack__")) {
    fail<TypeError>("from_dlpack: ", class_name(object), " has no __dlpack__ method");
  }
  const std::int64_t device_type = device_type_of(object);
  if (device_type == dlpack::kOneApi) wait_for_sycl_producer(object);
  // A default stream means the current device's, and PyTorch exports from no other.
  std::shared_ptr<const void> current;
  if (device_type == dlpack::kCuda) {
    const std::int64_t index = to_integer(object.attr("__dlpack_device__")()[1], "a DLPack device");
    current = without_gil([&] { return detail::cuda::make_current(cuda_device(index)); });
  }
  nb::dict stream;
  if (has_cuda_streams(device_type)) stream["stream"] = detail::cuda::kLegacyStream;
  try {
    return object.attr("__dlpack__")(
        nb::arg("max_version") = nb::make_tuple(dlpack::kMajorVersion, dlpack::kMinorVersion),
        nb::arg("copy") = allow_copy ? nb::object(nb::none()) : nb::bool_(false), **stream);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return object.attr("__dlpack__")(**stream);  // It predates those keywords.
}

/// Takes the tensor out of its capsule, after which we owe the call of its deleter.
template <class Managed>
std::shared_ptr<Managed> consume(nb::handle capsule) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kName));
  PyCapsule_SetName(capsule.ptr(), Managed::kUsedName);
  return {managed, [](Managed* used) {
            // Deleters have to take the GIL, which cannot be had once the interpreter has gone.
            if (used->deleter == nullptr || !nb::is_alive()) return;
            const GilHeld gil;
            used->deleter(used);
          }};
}

DType to_dtype(dlpack::DataType type) {
  const auto* known = std::ranges::find(dlpack::kTypes, type, &dlpack::NamedType::type);
  if (known == dlpack::kTypes.end()) {
    fail<BufferError>("DLPack type code ", int{type.code}, " with ", int{type.bits}, " bits and ",
                      type.lanes, " lanes is not supported");
  }
  return DType(known->name);
}

Layout to_layout(const dlpack::Tensor& tensor, std::int64_t itemsize) {
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  if (rank > kMaxRank || (rank > 0 && tensor.shape == nullptr) ||
      tensor.byte_offset > std::numeric_limits<std::int64_t>::max()) {
    fail<BufferError>("the DLPack tensor is malformed: ", tensor.ndim, " axes at byte offset ",
                      tensor.byte_offset);
  }
  const auto offset = static_cast<std::int64_t>(tensor.byte_offset);
  Dims shape(std::span<const std::int64_t>(tensor.shape, rank));
  if (tensor.strides == nullptr) return Layout::compact(std::move(shape), itemsize).shifted(offset);
  Dims strides;
  for (std::size_t i = 0; i < rank; ++i) {
    strides.push_back(detail::checked_mul(tensor.strides[i], itemsize));
  }
  return {std::move(shape), std::move(strides), itemsize, offset};
}

/// The producer has put its work before the legacy stream's, and our queues do not follow that one.
Array to_cuda_array(const dlpack::Tensor& tensor, const Layout& layout, const DType& dtype,
                    bool readonly, std::shared_ptr<const void> owner) {
  const Device device = without_gil([&] {
    const void* first = static_cast<std::byte*>(tensor.data) + layout.offset();
    return tensor.device.type == dlpack::kCuda
               ? cuda_device(tensor.device.index)
               : detail::cuda::device_holding(layout.size() > 0 ? first : nullptr);
  });
  Array array = array_at(tensor.data, layout, dtype, device, readonly, std::move(owner));
  if (has_cuda_streams(tensor.device.type)) {
    without_gil(
        [&] { detail::cuda::wait_for_stream(array.buffer(), detail::cuda::kLegacyStream); });
  }
  return array;
}

Array to_array(const dlpack::Tensor& tensor, bool readonly, std::shared_ptr<const void> owner) {
  const DType dtype = to_dtype(tensor.dtype);
  const Layout layout = to_layout(tensor, dtype.itemsize());
  if (tensor.data == nullptr && layout.size() > 0) {
    fail<BufferError>("the DLPack tensor has ", layout.size(), " elements but no data");
  }
  if (tensor.device.type == dlpack::kCpu) {
    return array_at(tensor.data, layout, dtype, detail::cpu_device(), readonly, std::move(owner));
  }
  if (has_cuda_streams(tensor.device.type) || tensor.device.type == dlpack::kCudaHost) {
    return to_cuda_array(tensor, layout, dtype, readonly, std::move(owner));
  }
  if (tensor.device.type == dlpack::kOneApi) {
    const Device device =
        without_gil([&] { return detail::sycl::device_by_dlpack_id(tensor.device.index); });
    return array_at(tensor.data, layout, dtype, device, readonly, std::move(owner));
  }
  if (tensor.device.type != dlpack::kOpenCl) {
    fail<BufferError>("DLPack device type ", tensor.device.type, " is not supported");
  }
  if (layout.size() == 0) {
    return array_at(nullptr, layout, dtype, Device(concat("opencl:", tensor.device.index)),
                    readonly, std::move(owner));
  }
  Buffer buffer = detail::import_handle("opencl", tensor.data, std::move(owner));
  buffer.memory()->readonly = readonly;
  return {std::move(buffer), dtype, layout};
}

Array consume_capsule(nb::handle capsule, bool allow_copy) {
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::LegacyTensor::kName) != 0) {
    const auto managed = consume<dlpack::LegacyTensor>(capsule);
    return to_array(managed->tensor, false, managed);
  }
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::VersionedTensor::kName) == 0) {
    fail<BufferError>("expected an unused DLPack capsule, but got ", printed(capsule));
  }
  const auto managed = consume<dlpack::VersionedTensor>(capsule);
  if (managed->major != dlpack::kMajorVersion) {
    fail<BufferError>("DLPack version ", managed->major, " is not supported");
  }
  if (!allow_copy && (managed->flags & dlpack::kCopied) != 0) {
    fail<BufferError>("the exporter made a copy, which cannot serve as a view; use from_dlpack");
  }
  return to_array(managed->tensor, (managed->flags & dlpack::kReadOnly) != 0, managed);
}

}  // namespace

bool is_dlpack_on_device(nb::handle object) { return device_type_of(object) != dlpack::kCpu; }

Imported import_dlpack(nb::handle object, bool allow_copy) {
  Array array = consume_capsule(request_capsule(object, allow_copy), allow_copy);
  nb::object dtype = ElementType::of(array.dtype()).numpy;
  return {std::move(array), std::move(dtype)};
}

}  // namespace devferry::python
