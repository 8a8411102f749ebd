#include "bindings/exchange/protocols/sycl.hpp"

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <utility>

#include "backends/sycl/exchange.hpp"
#include "bindings/common/arguments.hpp"
#include "bindings/common/foreign.hpp"
#include "bindings/exchange/exporting.hpp"
#include "bindings/exchange/protocols/array_interface.hpp"
#include "exchange/borrowing.hpp"
#include "runtime/foreign_work.hpp"
#include "support/arithmetic.hpp"

namespace devferry::python {
namespace {

namespace sycl = detail::sycl;

constexpr std::int64_t kInterfaceVersion = 1;
/// An extra key that devferry adds to the interface. Other consumers ignore it.
constexpr const char* kExactType = "devferry.dtype";
constexpr const char* kQueueCapsule = "SyclQueueRef";

/// Marks `capsule` as used and returns its pointer. Null unless it is an unused capsule called
/// `name`. The capsule still frees what it points to.
void* consume(nb::handle capsule, const char* name, const char* used_name) {
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return nullptr;
  void* reference = PyCapsule_GetPointer(capsule.ptr(), name);
  PyCapsule_SetName(capsule.ptr(), used_name);
  return reference;
}

struct Producer {
  Device device;
  void* queue = nullptr;    ///< Set only if `syclobj` is a queue.
  nb::object capsule = {};  ///< Owns `queue`.
};

/// Parses any form of `syclobj`. The protocol has no way to order work, so if `syclobj` is a queue,
/// this waits for it.
Producer find_producer(nb::handle syclobj, const void* address) {
  if (PyUnicode_Check(syclobj.ptr())) {
    const std::string filter = to_text(syclobj, "syclobj");
    return {without_gil([&] { return sycl::device_by_filter(filter, address); })};
  }
  const nb::object getter = find_attribute(syclobj, "_get_capsule");
  const nb::object capsule = getter ? getter() : nb::borrow(syclobj);
  if (void* queue = consume(capsule, kQueueCapsule, "used_SyclQueueRef")) {
    Device device = without_gil([&] { return sycl::device_by_queue(queue, address); });
    without_gil([&] { sycl::wait_for_queue(queue); });
    return {std::move(device), queue, capsule};
  }
  if (void* context = consume(capsule, "SyclContextRef", "used_SyclContextRef")) {
    return {without_gil([&] { return sycl::device_by_context(context, address); })};
  }
  fail<TypeError>(kSyclInterface, ": syclobj must be a queue, a context, a filter string or an ",
                  "unused capsule of a queue or context, not ", printed(capsule));
}

/// The queue to export as `syclobj`. dpnp computes only with arrays that share a queue, so this is
/// the queue that dpnp would choose itself.
nb::object export_queue(const Device& device) {
  void* own = without_gil([&] { return sycl::exported_queue(device); });
  const nb::module_ dpctl = nb::module_::import_("dpctl");
  const nb::object queue =
      dpctl.attr("SyclQueue")(checked(PyCapsule_New(own, kQueueCapsule, nullptr)));
  return dpctl.attr("get_device_cached_queue")(
      nb::make_tuple(queue.attr("sycl_context"), queue.attr("sycl_device")));
}

Dims element_strides(const Layout& layout) {
  Dims strides;
  for (std::size_t axis = 0; axis < layout.rank(); ++axis) {
    const std::int64_t stride = layout.strides()[axis];
    if (stride % layout.itemsize() != 0 && layout.shape()[axis] > 1) {
      fail<BufferError>(kSyclInterface, " counts strides in elements, but strides ",
                        layout.strides(), " are no multiples of ", layout.itemsize(),
                        " bytes; export a copy");
    }
    strides.push_back(stride / layout.itemsize());
  }
  return strides;
}

/// dpctl accepts only NumPy's built-in numeric types. So any other type is exported as the unsigned
/// integer of the same size, if there is one, with the real type under `kExactType`. This is not
/// done for dpnp, which would compute with those integers.
void describe_type(const nb::dict& fields, const Imported& own) {
  const DType& type = own.array.dtype();
  const int number = reinterpret_cast<PyArray_Descr*>(own.dtype.ptr())->type_num;
  const bool exports_as_unsigned =
      !PyTypeNum_ISNUMBER(number) && type.itemsize() <= 8 &&
      std::has_single_bit(static_cast<std::uint64_t>(type.itemsize())) &&
      !is_called_by_dpnp(own.array.device());
  fields["typestr"] = exports_as_unsigned
                          ? nb::object(nb::str(concat("<u", type.itemsize()).c_str()))
                          : own.dtype.attr("str");
  fields["descr"] = own.dtype.attr("descr");
  if (exports_as_unsigned) fields[kExactType] = own.dtype;
}

void* reference_of(nb::handle queue) {
  return reinterpret_cast<void*>(to_integer(queue.attr("addressof_ref")(), "a queue"));
}

}  // namespace

std::optional<Imported> import_sycl_array(nb::handle object) {
  nb::object fields = find_attribute(object, kSyclInterface);
  if (!fields) return std::nullopt;
  const ArrayInterface interface(kSyclInterface, std::move(fields));
  if (interface.version() != kInterfaceVersion) {
    fail<std::invalid_argument>(kSyclInterface, " has version ", interface.version(),
                                "; only 1 is supported");
  }
  ElementType type = interface.element_type();
  if (const nb::object exact = interface.optional(kExactType); !exact.is_none()) {
    ElementType hidden = ElementType::parse(exact);
    if (hidden.core.itemsize() == type.core.itemsize()) type = std::move(hidden);
  }
  const std::int64_t itemsize = type.core.itemsize();
  Layout layout = interface.layout(itemsize, itemsize);
  if (const nb::object offset = interface.optional("offset"); !offset.is_none()) {
    layout = layout.shifted(detail::checked_mul(to_integer(offset, "offset"), itemsize));
  }
  const nb::object data = interface.data();
  void* start = to_pointer(data[0], layout.nbytes());
  const nb::object flag = data[1];
  // dpctl's memory objects are always writable, but they set the flag that means read-only.
  const bool readonly = static_cast<bool>(nb::bool_(nb::handle(flag))) &&
                        !is_instance_of(object, "dpctl.memory._memory", "_Memory");

  const Producer producer = find_producer(interface.required("syclobj"), start);
  Array array =
      detail::array_at(start, layout, type.core, producer.device, readonly, keep_alive(object));
  // An offset could point into another allocation, so check that the start address and the elements
  // lie in the same one.
  if (const ByteRange span = layout.span();
      layout.size() > 0 && (span.begin > 0 || span.end <= 0)) {
    const std::int64_t begin = std::min<std::int64_t>(span.begin, 0);
    Buffer::from_pointer(static_cast<std::byte*>(start) + begin,
                         std::max<std::int64_t>(span.end, 1) - begin, producer.device);
  }
  if (producer.queue != nullptr) {
    detail::share_for_good(array.buffer(), sycl::foreign_stream(producer.device, producer.queue));
  }
  return Imported{std::move(array), std::move(type.numpy), object};
}

nb::object export_sycl_array(const Imported& own) {
  const Array& array = own.array;
  const Buffer& buffer = array.buffer();
  const Layout& layout = array.layout();
  if (!is_sycl(array.device())) {
    throw nb::attribute_error(
        concat(kSyclInterface, " exists on sycl, not on ", array.device().spec()).c_str());
  }
  const bool is_empty = layout.nbytes() == 0;
  const bool is_plain = is_empty || layout.is_contiguous();
  nb::dict fields;
  fields["version"] = kInterfaceVersion;
  fields["shape"] = to_tuple(layout.shape());
  describe_type(fields, own);
  fields["strides"] = is_plain ? nb::none() : nb::object(to_tuple(element_strides(layout)));
  fields["offset"] = is_plain ? 0 : (layout.offset() - layout.span().begin) / layout.itemsize();
  fields["syclobj"] = export_queue(array.device());
  const void* lowest =
      is_empty ? without_gil([&] { return sycl::placeholder(array.device(), buffer.kind()); })
               : static_cast<std::byte*>(buffer.pointer()) + layout.span().begin;
  fields["data"] = nb::make_tuple(reinterpret_cast<std::uintptr_t>(lowest), buffer.readonly());
  wait_for_export(array);
  return fields;
}

std::optional<Queue> import_sycl_queue(nb::handle object) {
  if (!is_instance_of(object, "dpctl", "SyclQueue")) return std::nullopt;
  void* queue = reference_of(object);
  const std::shared_ptr<const void> owner = keep_alive(object);
  return without_gil([&] { return sycl::queue_over(queue, owner); });
}

std::shared_ptr<detail::Stream> import_sycl_stream(nb::handle object, const Device& device) {
  if (!is_sycl(device) || !is_instance_of(object, "dpctl", "SyclQueue")) return nullptr;
  void* queue = reference_of(object);
  return without_gil(
      [&] { return sycl::foreign_stream(sycl::device_by_queue(queue, nullptr), queue); });
}

bool is_called_by_dpnp(const Device& device) { return is_sycl(device) && is_called_from("dpnp"); }

void wait_for_sycl_producer(nb::handle object) {
  if (const nb::object queue = find_attribute(object, "sycl_queue")) find_producer(queue, nullptr);
}

}  // namespace devferry::python
