#include "bindings/common/numpy.hpp"

#include <array>
#include <map>
#include <optional>
#include <utility>

#include "bindings/common/arguments.hpp"
#include "bindings/common/dtypes.hpp"
#include "devferry/error.hpp"

namespace devferry::python {
namespace {

PyArray_Descr* descr(nb::handle dtype) { return reinterpret_cast<PyArray_Descr*>(dtype.ptr()); }

/// For the many NumPy calls that take over a reference to the dtype.
PyArray_Descr* given_away(nb::handle dtype) { return descr(dtype.inc_ref()); }

/// `np.dtype(spec)`, where a name may also be one of ml_dtypes'.
nb::object to_dtype(nb::handle spec) {
  PyArray_Descr* dtype = nullptr;
  if (PyArray_DescrConverter(spec.ptr(), &dtype) == NPY_FAIL &&
      PyErr_ExceptionMatches(PyExc_TypeError) != 0) {
    PyErr_Clear();
    nb::module_::import_("ml_dtypes");  // It registers its names with NumPy.
    PyArray_DescrConverter(spec.ptr(), &dtype);
  }
  return checked(reinterpret_cast<PyObject*>(dtype));
}

/// For the types that ml_dtypes and other packages register with NumPy.
const DType* registered_number_type(nb::handle dtype) {
  static auto& known = *new std::map<int, DType>;  // Guarded by the GIL.
  PyArray_Descr* type = descr(dtype);
  if (!PyTypeNum_ISUSERDEF(type->type_num) || PyDataType_REFCHK(type)) return nullptr;
  auto found = known.find(type->type_num);
  if (found == known.end()) found = known.emplace(type->type_num, to_core_dtype(dtype)).first;
  return found->second.kind() == DType::Kind::Float ? &found->second : nullptr;
}

}  // namespace

const DType* plain_number_type(nb::handle dtype) {
  static std::array<std::optional<DType>, NPY_NTYPES_LEGACY> numbers;
  const PyArray_Descr* type = descr(dtype);
  if (!PyArray_ISNBO(type->byteorder)) return nullptr;
  if (!PyTypeNum_ISNUMBER(type->type_num)) return registered_number_type(dtype);
  std::optional<DType>& known = numbers.at(type->type_num);
  if (!known) known = to_core_dtype(dtype);
  return &*known;
}

ElementType ElementType::of(nb::handle dtype) {
  const DType* known = plain_number_type(dtype);
  return {nb::borrow(dtype), known != nullptr ? *known : cached_core_dtype(dtype)};
}

ElementType ElementType::parse(nb::handle spec, Dims* shape) {
  nb::object dtype = to_dtype(spec);
  while (PyDataType_HASSUBARRAY(descr(dtype))) {
    if (shape == nullptr)
      fail<TypeError>("the subarray type ", printed(dtype), " cannot be used here");
    for (const std::int64_t extent : to_dims(dtype.attr("shape"), "shape"))
      shape->push_back(extent);
    dtype = dtype.attr("base");
  }
  return of(dtype);
}

ElementType ElementType::of(const DType& type) {
  static auto& known = *new std::map<std::string, ElementType>;  // Guarded by the GIL.
  if (const auto found = known.find(type.name()); found != known.end()) return found->second;
  return known.emplace(type.name(), parse(nb::str(type.name().c_str()))).first->second;
}

nb::object new_ndarray(const Dims& shape, nb::handle dtype) {
  return checked(PyArray_Empty(static_cast<int>(shape.size()), shape.data(), given_away(dtype), 0));
}

nb::object ndarray_over(void* buffer, const Layout& layout, nb::handle dtype, bool readonly,
                        nb::handle base) {
  // Given a null pointer, NumPy would allocate memory of its own.
  alignas(std::max_align_t) static std::byte nothing;
  void* data = buffer == nullptr ? &nothing : static_cast<std::byte*>(buffer) + layout.offset();
  nb::object array = checked(PyArray_NewFromDescr(
      &PyArray_Type, given_away(dtype), static_cast<int>(layout.rank()), layout.shape().data(),
      layout.strides().data(), data, readonly ? 0 : NPY_ARRAY_WRITEABLE, nullptr));
  if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), base.inc_ref().ptr()) <
      0) {
    throw nb::python_error();
  }
  return array;
}

nb::object as_ndarray(nb::handle value) {
  return checked(PyArray_FromAny(value.ptr(), nullptr, 0, 0, 0, nullptr));
}

void refuse_masked_elements(nb::handle ndarray) {
  if (PyArray_CheckExact(ndarray.ptr())) return;
  // NumPy's masked arrays have this, and so do Astropy's.
  const nb::object mask = nb::getattr(ndarray, "_mask", nb::none());
  if (!PyArray_Check(mask.ptr()) && !PyArray_IsScalar(mask.ptr(), Generic)) return;
  if (nb::bool_(nb::module_::import_("numpy").attr("count_nonzero")(mask))) {
    fail<TypeError>("the array has masked elements, and the mask would be lost; pass its ",
                    "`.data` and `.mask`, or as a source its `.filled(value)`");
  }
}

bool is_ndarray_of(nb::handle value, const ElementType& type) {
  if (!PyArray_Check(value.ptr())) return false;
  PyArray_Descr* own = PyArray_DESCR(reinterpret_cast<PyArrayObject*>(value.ptr()));
  return PyArray_CanCastTypeTo(own, descr(type.numpy), NPY_EQUIV_CASTING) != 0 &&
         ElementType::of(nb::handle(reinterpret_cast<PyObject*>(own))).core.matches(type.core);
}

nb::object cast_for_assignment(nb::handle value, const ElementType& type) {
  if (PyArray_IsAnyScalar(value.ptr())) {
    // Assignment is stricter with scalars than `np.array` is.
    nb::object cell = new_ndarray({}, type.numpy);
    cell[nb::ellipsis()] = value;
    return cell;
  }
  return checked(
      PyArray_FromAny(value.ptr(), given_away(type.numpy), 0, 0, NPY_ARRAY_FORCECAST, nullptr));
}

}  // namespace devferry::python
