#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <limits>
#include <stdexcept>
#include <utility>
#include <vector>

#include "devferry/error.hpp"
#include "exchange/borrowing.hpp"
#include "exchange/dlpack.hpp"
#include "layout/standard_types.hpp"
#include "runtime/device_state.hpp"
#include "runtime/foreign_work.hpp"
#include "runtime/memory.hpp"
#include "runtime/registry.hpp"
#include "runtime/sharers.hpp"
#include "support/arithmetic.hpp"

namespace devferry {
namespace detail::dlpack {
namespace {

/// Opens the back end's driver. Null if no back end has that type.
const DlpackRules* rules_for(std::int32_t device_type) {
  if (device_type == kCpu) return &cpu_device().state().context().dlpack_rules();
  const std::optional<std::string> backend = backend_of_dlpack_type(device_type);
  return backend ? &Device(*backend).state().context().dlpack_rules() : nullptr;
}

/// CuPy divides a negative stride by the item size as if it were unsigned. Multiplying in the same
/// way undoes that, and no stride of real memory is anywhere near as large.
std::int64_t byte_stride(std::int64_t elements, std::int64_t itemsize) {
  constexpr std::int64_t kLargestStride = std::int64_t{1} << 48;
  std::uint64_t product = 0;
  const bool fits = !__builtin_mul_overflow(elements, itemsize, &product);
  const auto wrapped = static_cast<std::int64_t>(product);
  return fits && wrapped < 0 && wrapped > -kLargestStride ? wrapped
                                                          : checked_mul(elements, itemsize);
}

Layout layout_of(const Tensor& tensor, std::int64_t itemsize) {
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
  for (std::size_t i = 0; i < rank; ++i)
    strides.push_back(byte_stride(tensor.strides[i], itemsize));
  return {std::move(shape), std::move(strides), itemsize, offset};
}

/// Refuses an address that is not mapped. PyTorch exports a slice of a tensor that has no storage
/// as a small offset from null.
void check_mapped(const Buffer& host) {
  static const auto kPage = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto address = reinterpret_cast<std::uintptr_t>(address_of(host));
  const std::uintptr_t in_page = address % kPage;
  // This writes nothing back. It only looks the range up.
  if (host.nbytes() > 0 &&
      msync(reinterpret_cast<void*>(address - in_page), host.nbytes() + in_page, MS_ASYNC) != 0 &&
      errno == ENOMEM) {
    fail<BufferError>("the DLPack tensor's ", host.nbytes(), " bytes at address ", address,
                      " are not memory of this process; its storage may have been freed");
  }
}

/// Orders later use of `imported` with its producer's work.
void follow_producer(const Buffer& imported, const Request& request) {
  const std::shared_ptr<Sharers>& sharers = imported.memory()->region.sharers;
  if (!sharers || !request.asked) return;
  if (request.followed) share_for_good(imported, request.followed);
  if (request.followed && request.followed->identity() == request.asked->identity()) return;
  if (request.asked->is_capturing()) refuse_capture();
  sharers->add(request.asked->record());
}

Array import_tensor(const Tensor& tensor, ImportOptions options,
                    std::shared_ptr<const void> owner) {
  const bool readonly = options.readonly;
  const DType* dtype = find_dtype(tensor.dtype);
  if (dtype == nullptr) {
    fail<BufferError>("DLPack type code ", int{tensor.dtype.code}, " with ", int{tensor.dtype.bits},
                      " bits and ", tensor.dtype.lanes, " lanes is not supported");
  }
  const Layout layout = layout_of(tensor, dtype->itemsize());
  const bool is_empty = layout.size() == 0;
  if (tensor.data == nullptr && !is_empty) {
    fail<BufferError>("the DLPack tensor has ", layout.size(), " elements but no data");
  }
  const DlpackRules* rules = rules_for(tensor.device.type);
  if (rules == nullptr) {
    fail<BufferError>("DLPack device type ", tensor.device.type, " is not supported");
  }

  if (auto whole = is_empty ? std::nullopt : rules->import_handle(tensor.data, owner)) {
    if (readonly) make_read_only(*whole);
    return {*std::move(whole), *dtype, layout};
  }
  const auto first = reinterpret_cast<std::uintptr_t>(tensor.data) + layout.offset();
  const Device device =
      rules->device_holding(tensor.device, is_empty ? nullptr : reinterpret_cast<void*>(first));
  Array array = array_at(tensor.data, layout, *dtype, device, readonly, std::move(owner));
  if (device.state().is_cpu()) check_mapped(array.buffer());
  if (options.request != nullptr) {
    follow_producer(array.buffer(), *options.request);
  } else {
    follow_producer(array.buffer(), rules->request_for(tensor.device, {NumberedStream{}}));
  }
  return array;
}

template <class Managed>
std::shared_ptr<const Managed> take_over(void* tensor) {
  if (tensor == nullptr) fail<std::invalid_argument>("from_dlpack: the tensor is null");
  return {static_cast<Managed*>(tensor), [](Managed* used) {
            if (used->deleter != nullptr) used->deleter(used);
          }};
}

}  // namespace

const DType* find_dtype(DataType type) {
  for (const StandardType& known : kStandardTypes) {
    if (type == DataType{known.dlpack_code, known.bits}) return known.dtype();
  }
  return nullptr;
}

bool is_importable(std::int32_t device_type) {
  return backend_of_dlpack_type(device_type).has_value();
}

Request request_for(DeviceId device, const Parties& parties) {
  const DlpackRules* rules = rules_for(device.type);
  return rules != nullptr ? rules->request_for(device, parties) : Request{};
}

Array import_managed(const std::shared_ptr<const VersionedTensor>& managed, ImportOptions options) {
  if (managed->major != kMajorVersion) {
    fail<BufferError>("DLPack version ", managed->major, " is not supported");
  }
  options.readonly = options.readonly || (managed->flags & kReadOnly) != 0;
  return import_tensor(managed->tensor, options, managed);
}

Array import_managed(const std::shared_ptr<const LegacyTensor>& managed, ImportOptions options) {
  return import_tensor(managed->tensor, options, managed);
}

}  // namespace detail::dlpack

Array from_dlpack(DLManagedTensorVersioned* tensor) {
  using namespace detail::dlpack;
  return import_managed(take_over<VersionedTensor>(tensor), {});
}

Array from_dlpack(DLManagedTensor* tensor) {
  using namespace detail::dlpack;
  return import_managed(take_over<LegacyTensor>(tensor), {});
}

}  // namespace devferry
