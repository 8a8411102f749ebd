#include <utility>

#include "bindings/common/arguments.hpp"
#include "bindings/exchange/libraries/immutable.hpp"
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

nb::object request_capsule(nb::handle object, DlpackImportOptions options) {
  if (PyCapsule_CheckExact(object.ptr())) return nb::borrow(object);
  if (!nb::hasattr(object, "__dlpack__")) {
    fail<TypeError>("from_dlpack: ", class_name(object), " has no __dlpack__ method");
  }
  const dlpack::DeviceId device = device_of(object);
  dlpack::Request request;
  if (device.type != dlpack::kCpu) {
    wait_for_sycl_producer(object);
    request = without_gil([&] { return dlpack::request_for(device); });
  }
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
Array import_managed(const std::shared_ptr<const Managed>& managed, nb::handle producer) {
  const bool readonly =
      is_immutable(producer) || is_deleter_of_jax(reinterpret_cast<const void*>(managed->deleter));
  const auto import = [&] { return dlpack::import_managed(managed, readonly); };
  return dlpack::is_on_host(*managed) ? import() : without_gil(import);
}

Array consume_capsule(nb::handle capsule, nb::handle producer, bool may_copy) {
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::LegacyTensor::kName) != 0) {
    return import_managed(consume<dlpack::LegacyTensor>(capsule), producer);
  }
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::VersionedTensor::kName) == 0) {
    fail<BufferError>("expected an unused DLPack capsule, but got ", printed(capsule));
  }
  const auto managed = consume<dlpack::VersionedTensor>(capsule);
  Array array = import_managed(managed, producer);
  if (!may_copy && (managed->flags & dlpack::kCopied) != 0) {
    fail<BufferError>("the exporter made a copy, which cannot serve as a view; use from_dlpack");
  }
  return array;
}

}  // namespace

bool is_dlpack_on_device(nb::handle object) { return device_of(object).type != dlpack::kCpu; }

Imported import_dlpack(nb::handle object, DlpackImportOptions options) {
  Array array = consume_capsule(request_capsule(object, options), object, options.may_copy);
  nb::object dtype = ElementType::of(array.dtype()).numpy;
  return {std::move(array), std::move(dtype)};
}

}  // namespace devferry::python
