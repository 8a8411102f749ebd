// What the driver tells about an address.

#include <cstring>

#include "driver.hpp"
#include "memory.hpp"

namespace cuda_double {
namespace {

using Kind = Allocation::Kind;

template <class T>
void store(void* output, T value) {
  std::memcpy(output, static_cast<const void*>(&value), sizeof(T));
}

/// Writes one attribute of `address` to `output`. Most attributes are zero for pageable memory.
void query(CUpointer_attribute attribute, void* output, CUdeviceptr address) {
  const auto block = find_allocation(to_pointer(address));
  const bool known = block != nullptr;
  const auto type =
      known && block->kind() == Kind::Pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:  // Stream-ordered and mapped memory belong to a device.
      store<const void*>(output, known && block->origin() != Allocation::Origin::StreamOrdered &&
                                         block->origin() != Allocation::Origin::Mapped
                                     ? &block->owner()
                                     : nullptr);
      break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      store<unsigned>(output, known ? static_cast<unsigned>(type) : 0U);
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      current_context();
      store<CUdeviceptr>(output, known ? address : 0);
      break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:  // The narrowest "boolean" that the driver might write.
      store<bool>(output, known && block->kind() == Kind::Managed);
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      store<int>(output, known ? block->owner().ordinal : CU_DEVICE_INVALID);
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      store<const void*>(output, known ? block->start() : nullptr);
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      store<std::size_t>(output, known ? block->size() : 0);
      break;
    default:
      throw Outcome{CUDA_ERROR_INVALID_VALUE, "the double does not model this attribute"};
  }
}

}  // namespace
}  // namespace cuda_double

using namespace cuda_double;

CUresult cuPointerGetAttributes(unsigned int count, CUpointer_attribute* attributes, void** outputs,
                                CUdeviceptr address) {
  return enter(__func__, [&] {
    for (unsigned int i = 0; i < count; ++i) query(attributes[i], outputs[i], address);
  });
}

// Unlike the plural form, this fails for pageable memory.
CUresult cuPointerGetAttribute(void* output, CUpointer_attribute attribute, CUdeviceptr address) {
  return enter(__func__, [&] {
    if (find_allocation(to_pointer(address)) == nullptr) throw Outcome{CUDA_ERROR_INVALID_VALUE};
    query(attribute, output, address);
  });
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  return enter(__func__, [&] {
    current_context();
    const auto block = find_allocation(to_pointer(address));
    if (block == nullptr) throw Outcome{CUDA_ERROR_NOT_FOUND};
    if (start != nullptr) *start = reinterpret_cast<CUdeviceptr>(block->start());
    if (size != nullptr) *size = block->size();
  });
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr* output, void* address, unsigned int flags) {
  return enter(__func__, [&] {
    current_context();
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "flags must be 0");
    const auto block = find_allocation(address);
    if (block == nullptr || block->kind() != Kind::Pinned) throw Outcome{CUDA_ERROR_INVALID_VALUE};
    *output = reinterpret_cast<CUdeviceptr>(address);
  });
}
