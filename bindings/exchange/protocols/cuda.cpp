#include "bindings/exchange/protocols/cuda.hpp"

#include <stdexcept>
#include <utility>
#include <vector>

#include "backends/cuda/exchange.hpp"
#include "bindings/common/arguments.hpp"
#include "bindings/common/foreign.hpp"
#include "bindings/exchange/exporting.hpp"
#include "bindings/exchange/libraries/current_streams.hpp"
#include "bindings/exchange/protocols/array_interface.hpp"
#include "exchange/borrowing.hpp"
#include "runtime/device_state.hpp"
#include "runtime/foreign_work.hpp"
#include "runtime/queue_state.hpp"
#include "support/package_roots.hpp"

namespace devferry::python {
namespace {

namespace cuda = detail::cuda;

constexpr const char* kInterface = "__cuda_array_interface__";
constexpr const char* kStream = "__cuda_stream__";
constexpr std::int64_t kInterfaceVersion = 3;
constexpr std::int64_t kNoStream = 0;  // Used as a stream, this is the legacy one.

void require_cuda(const Device& device, const char* attribute) {
  if (is_cuda(device)) return;
  throw nb::attribute_error(concat(attribute, " exists on cuda, not on ", device.spec()).c_str());
}

/// The protocol has an array keep its stream valid. CuPy's names the current stream without doing
/// so.
detail::NumberedStream stream_of_interface(nb::handle object, std::int64_t number,
                                           const Buffer& imported) {
  detail::NumberedStream stream = identify_stream(imported, number);
  if (!stream.owner && !is_instance_of(object, "cupy", "ndarray")) {
    stream.owner = detail::NumberedStream::no_owner_needed();  // The import keeps the array alive.
  }
  return stream;
}

/// The interface tells the exporter nothing: not who the consumer is, nor its stream, nor when it
/// is done. So the memory is shared for good, on the default streams and the current ones. Several
/// consumers ignore the stream field, so devferry's own pending work is finished here instead.
void hand_over(const Array& array) {
  const Buffer& buffer = array.buffer();
  buffer.device().state().check_usable();
  detail::Streams streams = current_streams(buffer);
  without_gil([&] {
    streams.push_back(cuda::stream_now(cuda::device_of_streams(buffer), cuda::kLegacyStream));
    detail::prepare_export(detail::Access::of(buffer, array.layout(), detail::consumer_mode(array)),
                           streams, detail::OwnWork::CallerWaits);
    for (const auto& stream : streams) detail::share_for_good(buffer, stream);
  });
}

/// The stream in the interface of `object`, or `kNoStream` if it names none. `nullopt` if there is
/// no interface, or it refuses this array, as it may one that another protocol can describe.
std::optional<detail::NumberedStream> stream_in_interface(nb::handle object) {
  try {
    nb::object fields = find_attribute(object, kInterface);
    if (!fields) return std::nullopt;
    const nb::object given = ArrayInterface(kInterface, std::move(fields)).optional("stream");
    // Numba gives 0 for its default stream, although the protocol forbids that.
    const std::int64_t number = given.is_none() ? kNoStream : to_integer(given, "stream");
    if (number >= 0) return detail::NumberedStream{number};
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
  } catch (const std::logic_error&) {  // NOLINT(bugprone-empty-catch): the interface is malformed.
  }
  return std::nullopt;
}

void set_package_roots(nb::handle folders) {
  std::vector<std::string> roots;
  for (const nb::handle folder : folders) {
    if (!PyUnicode_Check(folder.ptr())) continue;
    std::string root = PyBytes_AsString(checked(PyUnicode_EncodeFSDefault(folder.ptr())).ptr());
    if (root.starts_with('/')) roots.push_back(std::move(root));
  }
  detail::set_package_roots(std::move(roots));
}

}  // namespace

std::optional<Imported> import_cuda_array(nb::handle object) {
  nb::object fields = find_attribute(object, kInterface);
  if (!fields) return std::nullopt;
  const ArrayInterface interface(kInterface, std::move(fields));
  if (const std::int64_t version = interface.version();
      version < 0 || version > kInterfaceVersion) {
    fail<std::invalid_argument>(kInterface, " has version ", version, "; 0 to 3 are supported");
  }
  ElementType type = interface.element_type();
  const Layout layout = interface.layout(type.core.itemsize(), 1);
  const nb::object data = interface.data();
  void* first = to_pointer(data[0], layout.nbytes());
  const nb::object flag = data[1];
  std::optional<std::uintptr_t> stream;
  if (const nb::object given = interface.optional("stream"); !given.is_none()) {
    stream =
        cuda::check_stream(to_integer(given, concat(kInterface, ": stream").c_str()), kInterface);
  }

  // Before version 2, an empty array could have any address.
  const bool is_empty = layout.nbytes() == 0;
  const Device device =
      without_gil([&] { return cuda::device_holding(is_empty ? nullptr : first); });
  Array array =
      detail::array_at(first, layout, type.core, device,
                       static_cast<bool>(nb::bool_(nb::handle(flag))), keep_alive(object));
  // Assume the legacy stream if none is given: versions before 3 have no stream field, and Numba
  // leaves it unset for the default stream.
  const detail::NumberedStream producer = stream_of_interface(
      object, static_cast<std::int64_t>(stream.value_or(cuda::kLegacyStream)), array.buffer());
  detail::share_for_good(array.buffer(),
                         cuda::lasting_stream(cuda::device_of_streams(array.buffer()), producer));
  return Imported{std::move(array), std::move(type.numpy), object};
}

std::optional<detail::NumberedStream> find_producer_stream(nb::handle producer,
                                                           std::optional<int> index) {
  if (is_instance_of(producer, "torch", "Tensor")) return torch_stream(index);
  if (is_instance_of(producer, "cupy", "ndarray")) return cupy_stream(index);
  std::optional<detail::NumberedStream> stream = stream_in_interface(producer);
  if (!stream || stream->number == kNoStream) return std::nullopt;
  stream->owner = keep_alive(producer);
  return stream;
}

void follow_stream_of_ndarray(nb::handle ndarray, const Buffer& imported) {
  for (PyObject* link = ndarray.ptr(); link != nullptr && PyArray_Check(link);
       link = PyArray_BASE(reinterpret_cast<PyArrayObject*>(link))) {
    if (PyArray_CheckExact(link)) continue;
    if (std::optional<detail::NumberedStream> stream = stream_in_interface(link)) {
      stream->owner = detail::NumberedStream::no_owner_needed();
      detail::share_for_good(imported, cuda::lasting_stream(std::nullopt, *stream));
      return;
    }
  }
}

ByteRange cuda_array_addresses(nb::handle object) {
  nb::object fields = find_attribute(object, kInterface);
  if (!fields) return {};
  const ArrayInterface interface(kInterface, std::move(fields));
  const Layout layout = interface.layout(interface.element_type().core.itemsize(), 1);
  void* first = to_pointer(interface.data()[0], layout.nbytes());
  return layout.shifted(reinterpret_cast<std::intptr_t>(first)).span();
}

nb::object export_cuda_array(const Imported& own) {
  const Array& array = own.array;
  const Layout& layout = array.layout();
  require_cuda(array.device(), kInterface);
  hand_over(array);
  const auto start = reinterpret_cast<std::intptr_t>(detail::address_of(array.buffer()));
  nb::dict fields;
  fields["version"] = kInterfaceVersion;
  fields["shape"] = to_tuple(layout.shape());
  fields["typestr"] = own.dtype.attr("str");
  fields["descr"] = own.dtype.attr("descr");
  fields["strides"] = layout.is_contiguous() ? nb::none() : nb::object(to_tuple(layout.strides()));
  fields["data"] =
      nb::make_tuple(layout.nbytes() > 0 ? start + layout.offset() : 0, array.buffer().readonly());
  fields["stream"] = nb::none();
  return fields;
}

std::optional<Queue> import_cuda_stream(nb::handle object) {
  const nb::object offered = find_attribute(object, kStream);
  if (!offered) return std::nullopt;
  // Early versions of the protocol used a plain attribute instead of a method.
  const nb::object pair =
      require_pair(PyCallable_Check(offered.ptr()) ? offered() : offered, kStream);
  const std::int64_t version = to_integer(pair[0], "__cuda_stream__'s version");
  const std::int64_t handle = to_integer(pair[1], "__cuda_stream__'s handle");
  if (version != 0 || handle < 0) {
    fail<std::invalid_argument>(kStream, " must give version 0 and a handle, not ", printed(pair));
  }
  const std::shared_ptr<const void> owner = keep_alive(object);
  return without_gil([&] { return cuda::queue_over(handle, owner); });
}

nb::object export_cuda_stream(const Queue& queue) {
  require_cuda(queue.device(), kStream);
  void* handle = without_gil([&] { return queue.state().share_stream(); });
  return nb::cpp_function(
      [handle] { return nb::make_tuple(0, reinterpret_cast<std::uintptr_t>(handle)); });
}

void bind_cuda(nb::module_& module) {
  before_use = follow_current_streams;
  cuda::set_capture_probe(is_current_stream_capturing);
  set_package_roots(nb::module_::import_("sys").attr("path"));
  module.def("set_package_roots", set_package_roots);
}

}  // namespace devferry::python
