#include "bindings/common/dtypes.hpp"

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bindings/common/arguments.hpp"
#include "bindings/common/numpy.hpp"
#include "bindings/common/package.hpp"

namespace devferry::python {
namespace {

/// A field's name may hold lone surrogates.
constexpr const char* kNameErrors = "surrogatepass";

PyArray_Descr* descr(nb::handle dtype) { return reinterpret_cast<PyArray_Descr*>(dtype.ptr()); }

std::string encode_name(nb::handle name) {
  const nb::bytes bytes(checked(PyUnicode_AsEncodedString(name.ptr(), "utf-8", kNameErrors)));
  return {bytes.c_str(), bytes.size()};
}

nb::object decode_name(const std::string& name) {
  return checked(PyUnicode_DecodeUTF8(name.data(), std::ssize(name), kNameErrors));
}

/// Turns a dtype that is nested too deeply for the stack into a `RecursionError`.
class RecursionGuard {
 public:
  RecursionGuard() {
    if (Py_EnterRecursiveCall(" in a nested dtype") != 0) throw nb::python_error();
  }
  ~RecursionGuard() { Py_LeaveRecursiveCall(); }
  RecursionGuard(const RecursionGuard&) = delete;
  RecursionGuard& operator=(const RecursionGuard&) = delete;
};

DType describe(nb::handle dtype);

DType describe_record(nb::handle dtype) {
  const nb::object by_name = nb::borrow(PyDataType_FIELDS(descr(dtype)));
  const nb::object names = nb::borrow(PyDataType_NAMES(descr(dtype)));
  std::vector<DType::Field> fields;
  fields.reserve(nb::len(names));
  for (const nb::handle name : names) {
    const nb::tuple field(by_name[name]);  // The dtype, the offset, and perhaps a title.
    std::optional<std::string> title;
    if (field.size() > 2 && PyUnicode_Check(field[2].ptr())) title = encode_name(field[2]);
    const DType* number = plain_number_type(field[0]);
    fields.push_back({encode_name(name), number != nullptr ? *number : describe(field[0]),
                      to_integer(field[1], "an offset"), std::move(title)});
  }
  return DType::record(std::move(fields), PyDataType_ELSIZE(descr(dtype)));
}

DType describe_simple(nb::handle dtype) {
  const nb::object facts = package().describe_simple_dtype(dtype);
  const std::int64_t itemsize = PyDataType_ELSIZE(descr(dtype));
  std::vector<DType::Part> parts;
  if (itemsize > 0) {
    parts.push_back({0, itemsize, to_integer(facts[1], "a word size"), nb::cast<bool>(facts[2])});
  }
  return DType::custom(to_text(facts[0], "a dtype's name"), itemsize, std::move(parts));
}

DType describe(nb::handle dtype) {
  const RecursionGuard guard;
  if (PyDataType_HASSUBARRAY(descr(dtype))) {
    const PyArray_ArrayDescr* subarray = PyDataType_SUBARRAY(descr(dtype));
    const Dims shape = to_dims(subarray->shape, "shape");
    return DType::subarray(describe(reinterpret_cast<PyObject*>(subarray->base)),
                           {shape.begin(), shape.end()});
  }
  // A number may have fields too, as in `(np.uint32, rgba)`, but is copied as the number.
  const bool is_record = descr(dtype)->type_num == NPY_VOID && PyDataType_HASFIELDS(descr(dtype));
  return is_record ? describe_record(dtype) : describe_simple(dtype);
}

nb::object make_dtype(nb::handle spec) {
  return nb::handle(reinterpret_cast<PyObject*>(&PyArrayDescr_Type))(spec);
}

/// Raises whatever NumPy does for a type that it cannot make.
nb::object rebuild(const DType& type) {
  const RecursionGuard guard;
  if (type.kind() == DType::Kind::Subarray) {
    nb::list shape;
    for (const std::int64_t extent : type.shape()) shape.append(extent);
    return make_dtype(nb::make_tuple(rebuild(type.base()), nb::tuple(shape)));
  }
  if (type.kind() != DType::Kind::Record) {
    nb::object dtype = package().simple_dtype_named(decode_name(type.name()));
    return type.is_native() ? dtype : dtype.attr("newbyteorder")();
  }
  nb::list names;
  nb::list titles;
  nb::list formats;
  nb::list offsets;
  for (const DType::Field& field : type.fields()) {
    names.append(decode_name(field.name));
    titles.append(field.title ? decode_name(*field.title) : nb::none());
    formats.append(rebuild(field.dtype));
    offsets.append(field.offset);
  }
  nb::dict spec;
  spec["names"] = names;
  spec["titles"] = titles;
  spec["formats"] = formats;
  spec["offsets"] = offsets;
  spec["itemsize"] = type.itemsize();
  return make_dtype(spec);
}

/// Gives null if NumPy refuses what `make` asks of it.
template <class Make>
nb::object unless_refused(const Make& make) {
  try {
    return make();
  } catch (const TypeError&) {
    return {};
  } catch (const nb::python_error& error) {
    for (PyObject* refusal :
         {PyExc_TypeError, PyExc_ValueError, PyExc_OverflowError, PyExc_RecursionError}) {
      if (error.matches(refusal)) return {};
    }
    throw;
  }
}

}  // namespace

DType to_core_dtype(nb::handle dtype) {
  if (PyDataType_REFCHK(descr(dtype))) {
    fail<TypeError>("dtype ", nb::str(dtype).c_str(),
                    " holds references to Python objects, which cannot be moved");
  }
  if (PyDataType_ELSIZE(descr(dtype)) == 0) {
    fail<TypeError>("dtype ", nb::str(dtype).c_str(), " has no size; give one, as in 'S8'");
  }
  return describe(dtype);
}

DType cached_core_dtype(nb::handle dtype) {
  constexpr std::size_t kMaxCached = 256;
  static auto& cache = *new nb::dict;  // Guarded by the GIL.
  // A dtype that holds objects is about to be refused, and might not be hashable.
  if (PyDataType_REFCHK(descr(dtype))) return to_core_dtype(dtype);
  if (PyObject* known = PyDict_GetItemWithError(cache.ptr(), dtype.ptr())) {
    return *static_cast<const DType*>(nb::borrow<nb::capsule>(known).data());
  }
  if (PyErr_Occurred() != nullptr) throw nb::python_error();

  DType type = to_core_dtype(dtype);
  if (cache.size() >= kMaxCached) cache.clear();
  cache[dtype] =
      nb::capsule(new DType(type), [](void* own) noexcept { delete static_cast<DType*>(own); });
  return type;
}

nb::object to_numpy_dtype(const DType& type) {
  nb::object dtype = unless_refused([&] {
    // An array's own type is never a subarray, since NumPy moves those axes into the shape.
    if (type.kind() == DType::Kind::Subarray) return nb::object();
    // A file may give a known name to a type of another size or with other parts.
    nb::object named = rebuild(type);
    return to_core_dtype(named) == type ? named : nb::object();
  });
  if (!dtype) {
    dtype = unless_refused([&] { return make_dtype(nb::make_tuple("V", type.itemsize())); });
  }
  if (!dtype) {
    fail<FormatError>("a stored dtype of ", type.itemsize(), " bytes is too large for NumPy");
  }
  return dtype;
}

}  // namespace devferry::python
