#include <algorithm>
#include <cstdlib>
#include <type_traits>
#include <utility>

#include "array/copying.hpp"
#include "devferry/error.hpp"
#include "exchange/borrowing.hpp"
#include "exchange/dlpack.hpp"
#include "layout/standard_types.hpp"
#include "runtime/device_state.hpp"
#include "runtime/foreign_work.hpp"
#include "runtime/ordering.hpp"
#include "runtime/registry.hpp"
#include "support/keep.hpp"
#include "support/text.hpp"

namespace devferry {
namespace detail::dlpack {
namespace {

const DlpackRules& rules_of(const Device& device) {
  return device.state().context().dlpack_rules();
}

DataType data_type(const DType& dtype) {
  const StandardType* standard = standard_type(dtype);
  if (standard == nullptr) fail<BufferError>("DLPack has no type for ", dtype.name());
  return {standard->dlpack_code, standard->bits};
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

DeviceId choose_device(const Buffer& buffer, const std::optional<DeviceId>& wanted) {
  if (!wanted) return devices_of(buffer).front();
  const DeviceIds offered = rules_of(buffer.device()).devices_of(buffer);
  if (*wanted != DeviceId{} && std::ranges::find(offered, *wanted) == offered.end()) {
    fail<BufferError>("cannot export memory of ", buffer.device().spec(), " to DLPack device (",
                      wanted->type, ", ", wanted->index, ")");
  }
  return *wanted;
}

Array native_copy(const Array& array, const Device& device, MemoryKind kind) {
  const Layout layout = array.layout().compacted(Order::Keep);
  // This is no temporary: it is exposed, and must be able to reuse the blocks of earlier exports.
  const Buffer buffer =
      own_region(device, allocate_region(device, layout.nbytes(), kind), layout.nbytes(), kind);
  Array fresh(buffer, array.dtype().native(), layout);
  initialize(fresh, array, std::nullopt);
  return fresh;
}

/// Orders the consumer after pending work. Returns the loan, if the consumer has streams.
std::shared_ptr<const void> hand_over(const Array& array, const Waiter& waiter, Streams followed) {
  const Buffer& buffer = array.buffer();
  if (!waiter.is_needed) {
    buffer.pointer();  // The consumer orders its own work, as with a raw address.
    return nullptr;
  }
  if (waiter.stream) {
    prepare_export(Access::whole(buffer, Mode::ReadWrite), {waiter.stream}, OwnWork::StreamsWait);
    followed.push_back(waiter.followed);
  } else {
    wait_for_queues(array, consumer_mode(array));
    expose_to_host(buffer);
  }
  return followed.empty() ? nullptr : lend(buffer, followed);
}

/// Owns everything that an exported tensor points to.
template <class Managed>
struct Export {
  Buffer buffer;
  Dims shape;
  std::shared_ptr<const void> attachment;
  Dims strides = {};
  Managed managed = {};
};

template <class Managed>
Managed* describe(const Array& array, DeviceId device, std::shared_ptr<const void> attachment) {
  const Layout& layout = array.layout();
  auto held = std::make_unique<Export<Managed>>(
      Export<Managed>{array.buffer(), layout.shape(), std::move(attachment)});
  for (const std::int64_t stride : layout.strides()) {
    // By now, a stride can be negative only on an axis where it is never used.
    held->strides.push_back(std::abs(stride) / layout.itemsize());
  }

  Tensor& tensor = held->managed.tensor;
  tensor = {nullptr,
            device,
            static_cast<std::int32_t>(layout.rank()),
            data_type(array.dtype()),
            held->shape.data(),
            held->strides.data()};
  if (layout.size() > 0) {
    const Location first = array.buffer().memory()->region.start + layout.offset();
    const bool by_handle = first.handle != nullptr && device.type != kCpu;
    tensor.data = by_handle ? first.handle : first.address;
    tensor.byte_offset = by_handle ? first.offset : 0;
  }
  held->managed.context = held.get();
  held->managed.deleter = [](Managed* self) {
    delete static_cast<Export<Managed>*>(self->context);
  };
  return &held.release()->managed;
}

}  // namespace

DeviceIds devices_of(const Buffer& buffer) {
  DeviceIds ids = rules_of(buffer.device()).devices_of(buffer);
  if (ids.empty()) {
    fail<BufferError>("DLPack cannot describe this memory of ", buffer.device().spec(),
                      ": it has no name for the device, or for any but its default context");
  }
  return ids;
}

template <class Managed>
Managed* export_array(const Array& array, const ExportOptions& options) {
  const Buffer& buffer = array.buffer();
  const DeviceId device = choose_device(buffer, options.device);
  const bool for_host = device.type == kCpu;
  const bool download = for_host && !buffer.host_accessible();
  data_type(array.dtype());
  const Waiter waiter = options.stream && !for_host
                            ? Waiter{.stream = options.stream, .followed = options.stream}
                            : rules_of(for_host ? cpu_device() : buffer.device())
                                  .waiter_for(buffer, device, options.stream_number);

  const char* reason = download ? "it is not in host memory" : obstacle(array);
  if (reason != nullptr && options.copy == false) {
    fail<BufferError>("DLPack: this array needs a copy, which copy=False forbids: ", reason);
  }
  const bool copies = options.copy == true || reason != nullptr;
  const bool readonly = !copies && buffer.readonly();
  if (readonly && std::is_same_v<Managed, LegacyTensor>) {
    fail<BufferError>("DLPack: read-only memory needs max_version=(1, 0) or later");
  }

  const Array exported = !copies    ? array
                         : download ? native_copy(array, cpu_device(), MemoryKind::Device)
                                    : native_copy(array, array.device(), buffer.kind());
  const std::shared_ptr<const void> loan = hand_over(exported, waiter, options.unnamed_streams);
  Managed* managed = describe<Managed>(exported, device, keep_both(loan, options.attachment));
  if constexpr (std::is_same_v<Managed, VersionedTensor>) {
    managed->flags = (readonly ? kReadOnly : 0) | (copies ? kCopied : 0);
  }
  return managed;
}

template VersionedTensor* export_array(const Array&, const ExportOptions&);
template LegacyTensor* export_array(const Array&, const ExportOptions&);

}  // namespace detail::dlpack

DLManagedTensorVersioned* to_dlpack(const Array& array, const DlpackOptions& options) {
  using namespace detail::dlpack;
  ExportOptions wanted{options.to_host ? std::optional(DeviceId{}) : std::nullopt, options.copy};
  if (options.stream) wanted.stream_number = detail::NumberedStream{*options.stream};
  return reinterpret_cast<DLManagedTensorVersioned*>(export_array<VersionedTensor>(array, wanted));
}

}  // namespace devferry
