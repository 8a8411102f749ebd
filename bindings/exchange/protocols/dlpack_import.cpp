#include <utility>

#include "bindings/common/arguments.hpp"
#include "bindings/exchange/libraries/immutable.hpp"
#include "bindings/exchange/protocols/cuda.hpp"
#include "bindings/exchange/protocols/dlpack.hpp"
#include "bindings/exchange/protocols/sycl.hpp"
#include "exchange/dlpack.hpp"

namespace devferry::python {
namespace {

namespace dlpack = detail::dlpack;

nb::object ask_for_device(nb::handle object) {
  try {
    return object.attr("__dlpack_device__")();
  } catch (const nb::python_error&) {
    refuse_deleted(object);
    throw;
  }
}

dlpack::DeviceId device_of(nb::handle object) {
  if (!nb::hasattr(object, "__dlpack_device__") || PyType_Check(object.ptr())) return {};
  const nb::object pair = ask_for_device(object);
  const auto type = static_cast<std::int32_t>(to_integer(pair[0], "a DLPack device type"));
  if (type == dlpack::kCpu) return {};
  return {type, static_cast<std::int32_t>(to_integer(pair[1], "a DLPack device"))};
}

thread_local const Queue* consuming_queue = nullptr;

dlpack::Request request_for(nb::handle object, dlpack::DeviceId device) {
  if (device.type == dlpack::kCpu) return {};
  wait_for_sycl_producer(object);
  dlpack::Parties parties{.is_immutable = is_immutable(object), .queue = consuming_queue};
  if (!parties.is_immutable &&
      (device.type == dlpack::kCuda || device.type == dlpack::kCudaManaged)) {
    parties.producer = find_producer_stream(
        object, device.type == dlpack::kCuda ? std::optional(device.index) : std::nullopt);
  }
  return without_gil([&] { return dlpack::request_for(device, parties); });
}

nb::object request_capsule(nb::handle object, dlpack::DeviceId device,
                           const dlpack::Request& request, DlpackImportOptions options) {
  nb::dict original;
  if (request.stream) original["stream"] = *request.stream;
  nb::dict later;
  later["max_version"] = nb::make_tuple(dlpack::kMajorVersion, dlpack::kMinorVersion);
  later["copy"] = options.may_copy ? nb::object(nb::none()) : nb::bool_(false);
  if (options.host_will_do && !dlpack::is_importable(device.type)) {
    later["dl_device"] = nb::make_tuple(dlpack::kCpu, 0);
  }
  try {
    return object.attr("__dlpack__")(**later, **original);
  } catch (const nb::python_error& error) {
    // Retry only on an exact `TypeError`, because Arrow rejects an array with a subclass of it.
    if (!error.type().is(PyExc_TypeError)) throw;
  }
  return object.attr("__dlpack__")(**original);  // The producer predates the newer keywords.
}

/// Takes the tensor out of its capsule, which makes devferry responsible for calling its deleter.
template <class Managed>
std::shared_ptr<const Managed> consume(nb::handle capsule) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kName));
  PyCapsule_SetName(capsule.ptr(), Managed::kUsedName);
  return {managed, [](Managed* used) {
            // Deleters have to take the GIL, which is impossible once the interpreter has shut
            // down.
            if (used->deleter == nullptr || !nb::is_alive()) return;
            const GilHeld gil;
            used->deleter(used);
          }};
}

template <class Managed>
Array import_managed(const std::shared_ptr<const Managed>& managed, nb::handle producer,
                     const dlpack::Request* request) {
  const bool readonly =
      is_immutable(producer) || is_deleter_of_jax(reinterpret_cast<const void*>(managed->deleter));
  const auto import = [&] { return dlpack::import_managed(managed, {readonly, request}); };
  return dlpack::is_on_host(*managed) ? import() : without_gil(import);
}

Array consume_capsule(nb::handle capsule, nb::handle producer, const dlpack::Request* request,
                      bool may_copy) {
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::LegacyTensor::kName) != 0) {
    return import_managed(consume<dlpack::LegacyTensor>(capsule), producer, request);
  }
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::VersionedTensor::kName) == 0) {
    fail<BufferError>("expected an unused DLPack capsule, but got ", printed(capsule));
  }
  const auto managed = consume<dlpack::VersionedTensor>(capsule);
  Array array = import_managed(managed, producer, request);
  if (!may_copy && (managed->flags & dlpack::kCopied) != 0) {
    fail<BufferError>("the exporter made a copy, which cannot serve as a view; use from_dlpack");
  }
  return array;
}

Array ask_for_array(nb::handle object, DlpackImportOptions options) {
  if (!nb::hasattr(object, "__dlpack__")) {
    fail<TypeError>("from_dlpack: ", class_name(object), " has no __dlpack__ method");
  }
  const dlpack::DeviceId device = device_of(object);
  const dlpack::Request request = request_for(object, device);
  // A producer that does not name its device may still export a GPU's memory.
  return consume_capsule(request_capsule(object, device, request, options), object,
                         request.asked ? &request : nullptr, options.may_copy);
}

}  // namespace

bool is_dlpack_on_device(nb::handle object) { return device_of(object).type != dlpack::kCpu; }

ImportingFor::ImportingFor(const std::optional<Queue>& queue)
    : outer_(std::exchange(consuming_queue, queue ? &*queue : nullptr)) {}

ImportingFor::~ImportingFor() { consuming_queue = outer_; }

Imported import_dlpack(nb::handle object, DlpackImportOptions options) {
  Array array = PyCapsule_CheckExact(object.ptr())
                    ? consume_capsule(object, object, nullptr, options.may_copy)
                    : ask_for_array(object, options);
  nb::object dtype = ElementType::of(array.dtype()).numpy;
  return {std::move(array), std::move(dtype)};
}

}  // namespace devferry::python
