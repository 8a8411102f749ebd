#include "bindings/exchange/libraries/torch.hpp"

#include <array>
#include <functional>
#include <stdexcept>
#include <utility>

#include "bindings/common/arguments.hpp"
#include "bindings/common/foreign.hpp"
#include "bindings/exchange/exporting.hpp"
#include "bindings/exchange/protocols/dlpack.hpp"
#include "exchange/borrowing.hpp"
#include "exchange/dlpack.hpp"
#include "hostcopy/pages.hpp"
#include "runtime/device_state.hpp"
#include "runtime/exporter.hpp"
#include "runtime/memory.hpp"
#include "runtime/registry.hpp"

namespace devferry::python {
namespace {

namespace dlpack = detail::dlpack;

const dlpack::ExchangeTable* exchange_table_of(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::ExchangeTable::kName) == 0) return nullptr;
  const auto* table = static_cast<const dlpack::ExchangeTable*>(
      PyCapsule_GetPointer(capsule.ptr(), dlpack::ExchangeTable::kName));
  return table->major == dlpack::kMajorVersion && table->describe != nullptr ? table : nullptr;
}

/// The PyTorch objects that every call needs, looked up once.
struct Torch {
  nb::object module;
  nb::object tensor_type = module.attr("Tensor");
  nb::object parameter_type = module.attr("nn").attr("Parameter");
  const dlpack::ExchangeTable* table = exchange_table_of(tensor_type);  ///< Null in older versions.
  nb::object increment_version = module.attr("autograd").attr("graph").attr("increment_version");
  /// The function that `increment_version` wraps, which is twice as fast. In versions of PyTorch
  /// that have the exchange table, it takes a tuple of tensors.
  nb::object increment_versions = module.attr("_C").attr("_increment_version");

  // Unbound methods, for use with `call`.
  nb::object is_neg = tensor_type.attr("is_neg");
  nb::object is_conj = tensor_type.attr("is_conj");
  nb::object untyped_storage = tensor_type.attr("untyped_storage");
  nb::object data_ptr = module.attr("UntypedStorage").attr("data_ptr");
  nb::object resizable = module.attr("UntypedStorage").attr("resizable");
  nb::object nbytes = module.attr("UntypedStorage").attr("nbytes");
};

/// Set by `is_tensor`, under the GIL, when it first sees a tensor. Never freed.
const Torch* torch = nullptr;

nb::object call(nb::handle object, nb::handle method) {
  return checked(PyObject_CallOneArg(method.ptr(), object.ptr()));
}

/// Whether `tensor` is exactly a `Tensor` or a `Parameter`, and so overrides no methods.
bool is_plain(nb::handle tensor) {
  return tensor.type().is(torch->tensor_type) || tensor.type().is(torch->parameter_type);
}

/// Disables subclass overrides for a scope, so that any tensor behaves like a plain one.
class OverridesSuspended {
 public:
  explicit OverridesSuspended(nb::handle tensor) {
    if (is_plain(tensor)) return;
    guard_ = torch->module.attr("_C").attr("DisableTorchFunctionSubclass")();
    guard_.attr("__enter__")();
  }
  ~OverridesSuspended() {
    if (guard_)
      Py_XDECREF(PyObject_CallMethod(guard_.ptr(), "__exit__", "sss", nullptr, nullptr, nullptr));
  }
  OverridesSuspended(const OverridesSuspended&) = delete;
  OverridesSuspended& operator=(const OverridesSuspended&) = delete;

 private:
  nb::object guard_;
};

bool is_lazy(nb::handle tensor) {
  const OverridesSuspended plain(tensor);
  return call(tensor, torch->is_neg).is(Py_True) || call(tensor, torch->is_conj).is(Py_True);
}

/// The storage's current address range. Empty if it has been freed.
ByteRange addresses_in(nb::handle storage) {
  const std::int64_t begin = PyLong_AsLong(call(storage, torch->data_ptr).ptr());
  const std::int64_t size = PyLong_AsLong(call(storage, torch->nbytes).ptr());
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return begin == 0 ? ByteRange{} : ByteRange{begin, begin + size};
}

bool contains(ByteRange whole, ByteRange part) {
  return whole.begin <= part.begin && part.end <= whole.end;
}

/// Whether the host address `first`, which is about to be written, is writable. PyTorch does not
/// record that memory which it borrowed is read-only, as a mapped file may be.
bool is_writable(nb::handle storage, void* first) {
  if (call(storage, torch->resizable).is(Py_True)) return true;
  // A cache of weak references to storages that passed the check, which costs as much as a small
  // copy.
  static auto& passed = *new std::array<nb::object, 251>;
  nb::object& slot = passed[std::hash<PyObject*>{}(storage.ptr()) % passed.size()];
  if (slot && slot().is(storage)) return true;
  if (!detail::hostcopy::is_writable(first)) return false;
  slot = nb::weakref(storage);
  return true;
}

/// Holds a tensor and the storage that it had when it was imported. Holding the storage keeps the
/// memory alive across `.data =` and `set_`, but the storage itself can still be resized or moved.
class TensorExporter final : public detail::Exporter {
 public:
  TensorExporter(nb::handle tensor, nb::handle storage, ByteRange addresses)
      : tensor_(tensor), storage_(storage), addresses_(addresses) {
    const nb::tuple both = nb::make_tuple(tensor, storage);
    both_ = both;
    keep_ = keep_alive(both);
  }

  /// The only Python object that this holds a reference to: a tuple of the tensor and its storage.
  nb::handle kept() const { return both_; }

  nb::handle tensor() const { return tensor_; }
  nb::handle storage() const { return storage_; }
  ByteRange addresses() const { return addresses_; }

  void check_present() const override {
    const GilHeld gil;
    if (addresses_in(storage_) == addresses_) return;
    fail<std::invalid_argument>("PyTorch has resized, freed or moved the storage of the tensor ",
                                "since this view of it was made; view the tensor again");
  }

  void check_writable(const Buffer& buffer) const override {
    if (!buffer.device().state().is_cpu()) return;
    const GilHeld gil;
    if (is_writable(storage_, buffer.pointer())) return;
    fail<std::invalid_argument>("the tensor's memory is read-only, as that of a file mapped for ",
                                "reading is; write to its .clone()");
  }

  void note_write() const override {
    const GilHeld gil;
    bump_version(tensor_);
  }

 private:
  nb::handle tensor_;
  nb::handle storage_;
  ByteRange addresses_;
  nb::handle both_;
  std::shared_ptr<const void> keep_;
};

/// The storage of a strided tensor whose elements are in real memory. For any other tensor, throws
/// `TypeError` with the reason.
nb::object require_storage(nb::handle tensor) {
  const auto is = [&](const char* property) { return tensor.attr(property).is(Py_True); };
  if (is("is_nested")) fail<TypeError>("a nested tensor is not one array; pass its .unbind()");
  if (!tensor.attr("layout").is(torch->module.attr("strided"))) {
    fail<TypeError>("a tensor of layout ", printed(tensor.attr("layout")),
                    " is not strided; pass its .to_dense(), or its indices and values");
  }
  if (is("is_quantized")) {
    fail<TypeError>(
        "a quantized tensor would lose its scale; pass its .dequantize() or .int_repr()");
  }
  try {
    nb::object storage = call(tensor, torch->untyped_storage);
    if (to_text(storage.attr("device").attr("type"), "a device") != "meta") {
      addresses_in(storage);
      return storage;
    }
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
  }
  fail<TypeError>("this ", class_name(tensor),
                  " has no storage with its elements: it is a meta or ",
                  "fake tensor, or wraps others; pass a plain tensor that holds the values");
}

void check_within_storage(nb::handle tensor, ByteRange stored) {
  const OverridesSuspended plain(tensor);
  const std::int64_t itemsize = to_integer(tensor.attr("element_size")(), "an element's size");
  const Layout in_elements(to_dims(tensor.attr("size")(), "shape"),
                           to_dims(tensor.attr("stride")(), "strides"), 1,
                           to_integer(tensor.attr("storage_offset")(), "an offset"));
  if (in_elements.size() == 0 || in_elements.span().end <= stored.size() / itemsize) return;
  fail<std::invalid_argument>("the tensor's elements are not in its storage, which has been freed ",
                              "or resized to ", stored.size(), " bytes");
}

/// A tensor over the same memory, without what PyTorch's `__dlpack__` rejects or drops:
/// `requires_grad` and the lazy negation and conjugate bits.
nb::object exportable(nb::handle tensor) {
  const OverridesSuspended plain(tensor);
  if (!tensor.attr("requires_grad").is(Py_True) && !is_lazy(tensor)) return nb::borrow(tensor);
  nb::object bare = tensor.attr("detach")();
  if (call(bare, torch->is_conj).is(Py_True)) bare = bare.attr("conj")();
  if (call(bare, torch->is_neg).is(Py_True)) bare = torch->module.attr("_neg_view")(bare);
  if (is_plain(tensor)) return bare;
  // Restore the subclass, so that its overrides still control the export.
  bare = bare.attr("as_subclass")(tensor.type());
  bare.attr("__dict__").attr("update")(tensor.attr("__dict__"));
  return bare;
}

/// Describes a host tensor through PyTorch's DLPack exchange table, which is the fast path. If it
/// returns a view, it also sets `storage` and that storage's address range `stored`.
std::optional<detail::HostView> describe_on_host(nb::handle tensor, nb::object& storage,
                                                 ByteRange& stored) {
  if (torch->table == nullptr || !is_plain(tensor)) return std::nullopt;
  dlpack::Tensor described;
  if (torch->table->describe(tensor.ptr(), &described) != 0) {
    PyErr_Clear();  // The slow path will report the reason.
    return std::nullopt;
  }
  const DType* dtype = dlpack::find_dtype(described.dtype);
  if (described.device.type != dlpack::kCpu || dtype == nullptr) return std::nullopt;
  const auto rank = static_cast<std::size_t>(described.ndim);
  const detail::HostView view{static_cast<std::byte*>(described.data) + described.byte_offset,
                              {described.shape, rank},
                              {described.strides, rank},
                              dtype,
                              dtype->itemsize()};
  const std::optional<ByteRange> addresses = detail::addresses_of(view);
  if (!addresses || rank > kMaxRank) return std::nullopt;
  try {
    storage = call(tensor, torch->untyped_storage);
    stored = addresses_in(storage);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return std::nullopt;
  }
  return contains(stored, *addresses) ? std::optional(view) : std::nullopt;
}

Imported import_view(const detail::HostView& view) {
  Dims strides(view.strides);
  for (std::int64_t& stride : strides) stride *= view.stride_unit;
  const Layout layout(Dims(view.shape), std::move(strides), view.dtype->itemsize());
  return {detail::array_at(view.first, layout, *view.dtype, detail::cpu_device(), false, nullptr),
          ElementType::of(*view.dtype).numpy};
}

/// The slow path, for tensors on other devices, empty tensors, subclasses, and all tensors that
/// have to be rejected.
Imported import_carefully(nb::handle tensor, nb::object& storage, ByteRange& stored) {
  {
    const OverridesSuspended plain(tensor);
    storage = require_storage(tensor);
    stored = addresses_in(storage);
  }
  // Check this first, because even asking for the device of a lazy tensor makes PyTorch read its
  // elements.
  check_within_storage(tensor, stored);
  try {
    // DLPack also orders the import after PyTorch's streams.
    return import_dlpack(exportable(tensor), {.may_copy = false});
  } catch (const BufferError& error) {
    fail<BufferError>("cannot take a tensor of ", printed(tensor.attr("dtype")), " on ",
                      printed(tensor.attr("device")), ": ", error.what());
  }
}

}  // namespace

bool is_tensor(nb::handle object) {
  if (torch == nullptr) {
    if (!is_instance_of(object, "torch", "Tensor")) return false;
    torch = new Torch{nb::module_::import_("torch")};
  }
  return PyObject_TypeCheck(object.ptr(),
                            reinterpret_cast<PyTypeObject*>(torch->tensor_type.ptr()));
}

Imported import_unresolved_tensor(nb::handle tensor) {
  nb::object storage;
  ByteRange stored;
  const std::optional<detail::HostView> view = describe_on_host(tensor, storage, stored);
  Imported imported = view ? import_view(*view) : import_carefully(tensor, storage, stored);
  if (imported.array.layout().size() == 0) return imported;
  const auto exporter = std::make_shared<TensorExporter>(tensor, storage, stored);
  detail::add_exporter(imported.array.buffer(), exporter);
  imported.kept = exporter->kept();
  return imported;
}

Imported import_tensor(nb::handle tensor) {
  Imported memory = import_unresolved_tensor(tensor);
  if (is_lazy(tensor)) {
    fail<BufferError>("the tensor has a lazy sign or conjugate, so its memory does not hold its ",
                      "values; pass its .resolve_conj().resolve_neg()");
  }
  return memory;
}

Imported import_tensor_values(nb::handle tensor) {
  Imported memory = import_unresolved_tensor(tensor);
  if (!is_lazy(tensor)) return memory;
  wait_for_access(memory.array, detail::Mode::Read);  // PyTorch reads it at once.
  const OverridesSuspended plain(tensor);
  Imported resolved =
      import_tensor(tensor.attr("detach")().attr("resolve_conj")().attr("resolve_neg")());
  detail::make_read_only(resolved.array.buffer());
  return resolved;
}

std::optional<detail::HostView> as_host_tensor(nb::handle tensor, bool for_writing,
                                               nb::object& storage) {
  ByteRange stored;
  const std::optional<detail::HostView> view = describe_on_host(tensor, storage, stored);
  if (!view || call(tensor, torch->is_neg).is(Py_True)) return std::nullopt;
  if (for_writing && !is_writable(storage, view->first)) return std::nullopt;
  const bool is_complex = view->dtype->kind() == DType::Kind::Complex;
  return is_complex && call(tensor, torch->is_conj).is(Py_True) ? std::nullopt : view;
}

void bump_version(nb::handle tensor) { bump_versions(nb::make_tuple(tensor)); }

void bump_versions(const nb::tuple& tensors) {
  if (torch->table == nullptr) {
    for (const nb::handle tensor : tensors) torch->increment_version(tensor);
    return;
  }
  checked(PyObject_CallOneArg(torch->increment_versions.ptr(), tensors.ptr()));
}

std::optional<ExportedTensor> tensor_behind(const detail::Exporter& exporter) {
  const auto* known = dynamic_cast<const TensorExporter*>(&exporter);
  if (known == nullptr) return std::nullopt;
  return ExportedTensor{known->tensor(), known->storage(), known->addresses()};
}

}  // namespace devferry::python
