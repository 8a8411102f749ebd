#include <unordered_set>
#include <utility>

#include "bindings/common/arguments.hpp"
#include "bindings/common/foreign.hpp"
#include "bindings/exchange/libraries/current_streams.hpp"
#include "bindings/exchange/protocols/dlpack.hpp"
#include "bindings/exchange/protocols/sycl.hpp"
#include "exchange/dlpack.hpp"
#include "runtime/device_state.hpp"
#include "support/fork.hpp"

namespace devferry::python {
namespace {

namespace dlpack = detail::dlpack;

/// Gives an export a unique number, by which its capsule can check that the export still exists.
/// This prevents a double free: when PyTorch fails to make a tensor, it calls the deleter but
/// leaves the capsule marked as unused, so the capsule would call the deleter again.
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

/// The tensor holds no Python object, so any thread may delete it.
template <class Managed>
nb::object make_capsule(const Array& array, dlpack::ExportOptions options) {
  const auto ticket = std::make_shared<Ticket>();
  options.attachment = ticket;
  Managed* managed = without_gil([&] { return dlpack::export_array<Managed>(array, options); });
  PyObject* capsule = PyCapsule_New(managed, Managed::kName, [](PyObject* self) {
    if (PyCapsule_IsValid(self, Managed::kName) == 0) return;  // A consumer has taken it.
    if (!Ticket::exists(PyCapsule_GetContext(self))) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kName));
    unused->deleter(unused);
  });
  if (capsule == nullptr) {
    managed->deleter(managed);
    throw nb::python_error();
  }
  PyCapsule_SetContext(capsule, ticket->number());
  return nb::steal(capsule);
}

Dims to_pair(nb::handle value, const char* what) {
  Dims pair = to_dims(value, what);
  if (pair.size() != 2) fail<TypeError>(what, " must be a pair of integers, not ", printed(value));
  return pair;
}

dlpack::DeviceId to_device_id(nb::handle dl_device) {
  const Dims pair = to_pair(dl_device, "dl_device");
  if (!std::in_range<std::int32_t>(pair[0]) || !std::in_range<std::int32_t>(pair[1])) {
    fail<BufferError>("there is no DLPack device ", pair);
  }
  return {static_cast<std::int32_t>(pair[0]), static_cast<std::int32_t>(pair[1])};
}

/// PyTorch refuses the device types of pinned and managed memory, and JAX that of managed memory.
/// Both take the plain device that the back end lists last.
bool needs_plain_device(const Buffer& buffer) {
  return is_cuda(buffer.device()) &&
         (is_called_from("torch") ||
          (buffer.kind() == MemoryKind::Shared && is_called_from("jax")));
}

}  // namespace

nb::tuple dlpack_device(const Buffer& buffer) {
  const dlpack::DeviceIds ids = dlpack::devices_of(buffer);
  const dlpack::DeviceId id = needs_plain_device(buffer) ? ids.back() : ids.front();
  return nb::make_tuple(id.type, id.index);
}

nb::object export_dlpack(const Array& array, nb::handle stream, nb::handle max_version,
                         nb::handle dl_device, nb::handle copy) {
  const bool versioned = !max_version.is_none() && to_pair(max_version, "max_version")[0] >= 1;
  dlpack::ExportOptions options{.copy = to_optional_bool(copy)};
  if (!stream.is_none()) {
    options.stream = import_sycl_stream(stream, array.device());
    if (!options.stream) {
      options.stream_number =
          identify_stream(array.buffer(), to_integer(stream, "__dlpack__: stream"));
    }
  } else if (array.buffer().kind() == MemoryKind::Host && is_called_from("torch")) {
    // To PyTorch this is host memory, which `non_blocking=True` copies on the current stream.
    options.unnamed_streams = current_streams(array.buffer());
    if (is_cuda(array.device()) && options.unnamed_streams.empty()) {
      options.unnamed_streams = {array.device().state().context().common_streams().by_default};
    }
  }
  if (!dl_device.is_none()) {
    options.device = to_device_id(dl_device);
  } else if (options.stream || is_called_by_dpnp(array.device()) ||
             needs_plain_device(array.buffer())) {
    // For dpctl and dpnp, this names the SYCL device rather than the host.
    options.device = dlpack::devices_of(array.buffer()).back();
  }
  return versioned ? make_capsule<dlpack::VersionedTensor>(array, std::move(options))
                   : make_capsule<dlpack::LegacyTensor>(array, std::move(options));
}

}  // namespace devferry::python
