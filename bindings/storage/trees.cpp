#include "bindings/storage/trees.hpp"

#include <cstring>
#include <stdexcept>
#include <utility>
#include <vector>

#include "bindings/common/arguments.hpp"
#include "bindings/common/dtypes.hpp"
#include "bindings/common/foreign.hpp"
#include "bindings/common/package.hpp"
#include "bindings/exchange/libraries/torch.hpp"
#include "bindings/exchange/values.hpp"
#include "bindings/storage/notes.hpp"
#include "serial/format/leaves.hpp"

namespace devferry::python {
namespace {

using detail::in_quotes;

Tree to_integer_leaf(nb::handle integer) {
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow);
  if (overflow == 0) return value;
  return Tree::BigInteger{to_text(checked(PyNumber_ToBase(integer.ptr(), 16)), "an integer")};
}

class TreeBuilder {
 public:
  explicit TreeBuilder(bool is_collective) : is_collective_(is_collective) {}

  NotedTree build_root(nb::handle object) && {
    Tree tree = build(object);
    Tree notes = std::move(notes_).finish(tree, is_collective_);
    return {std::move(tree), std::move(notes)};
  }

 private:
  Tree build(nb::handle object) {
    PyObject* raw = object.ptr();
    if (!PyDict_Check(raw) && !PyList_Check(raw) && !PyTuple_Check(raw)) return build_other(object);
    if (std::ssize(path_) == detail::kMaxNesting) fail_nesting();
    if (PyDict_Check(raw)) return build_dict(object);
    // Copy the items, since importing a leaf may run code that changes the list.
    const nb::object items = checked(PySequence_Tuple(raw));
    Tree::List list;
    list.reserve(nb::len(items));
    for (const nb::handle item : items) list.push_back(build_child(list.size(), item));
    if (PyTuple_Check(raw)) return Tree::Tuple{std::move(list)};
    return list;
  }

  [[noreturn]] void fail_nesting() const {
    fail<std::invalid_argument>("save: the tree is nested deeper than the limit of ",
                                detail::kMaxNesting, ", or contains itself, at ", path());
  }

  /// The package's `_trees.py` decides about anything but the commonest leaves. It may give a
  /// stand-in, such as an object's state, and may name an origin.
  Tree build_other(nb::handle object) {
    std::string origin;
    nb::object stand_in;
    Tree leaf = with_path_in_errors([&]() -> Tree {
      if (std::optional<Tree> common = build_common_leaf(object, origin)) return *std::move(common);
      const nb::object answer = package().stand_in(object, is_collective_);
      if (answer[1].is_none()) {
        stand_in = answer[0];
        return {};
      }
      origin = to_text(answer[1], "an origin");
      if (PyUnicode_Check(answer[0].ptr())) return to_text(answer[0], "a string");
      if (PyTuple_CheckExact(answer[0].ptr())) return build_shards(answer[0]);
      return build_foreign_array(answer[0]);
    });
    if (!stand_in) {
      notes_.add_leaf(origin,
                      leaf.get_if<Array>() != nullptr || leaf.get_if<Tree::Shards>() != nullptr);
      return leaf;
    }
    if (++stand_ins_ > 2 * detail::kMaxNesting) fail_nesting();
    notes_.add_object();
    Tree built = build(stand_in);
    --stand_ins_;
    return built;
  }

  /// Records the versions that PyTorch keeps beside a state dict's items.
  void note_metadata(nb::handle dict) {
    const nb::object metadata = find_attribute(dict, "_metadata");
    if (!metadata || !PyDict_Check(metadata.ptr()) || is_in_metadata_) return;
    try {
      TreeBuilder builder(false);
      builder.is_in_metadata_ = true;
      Tree values = builder.build(metadata);
      detail::for_each_leaf(Tree::List{Tree::List{values}},
                            [](const std::string&, const Tree& leaf) {
                              if (detail::is_stored_as_tensor(leaf))
                                fail<TypeError>("it holds an array");
                            });
      notes_.add_metadata(dotted_name(), std::move(values));
    } catch (const std::invalid_argument& error) {
      const std::string text = concat("the _metadata of ", path(), " is not saved: ", error.what());
      if (PyErr_WarnEx(PyExc_UserWarning, text.c_str(), 2) < 0) throw nb::python_error();
    }
  }

  Tree build_child(const Tree& key, nb::handle child) {
    path_.push_back(&key);
    Tree built = build(child);
    path_.pop_back();
    return built;
  }

  Tree build_dict(nb::handle object) {
    if (!PyDict_CheckExact(object.ptr())) {
      note_metadata(object);
      if (is_instance_of(object, "collections", "Counter")) notes_.add_counter(dotted_name());
    }
    const nb::object items = checked(PyMapping_Items(object.ptr()));
    Tree::Dict dict;
    dict.reserve(nb::len(items));
    for (const nb::handle item : items) {
      Tree key = with_path_in_errors([&] { return build_key(item[0]); });
      Tree value = build_child(key, item[1]);
      dict.emplace_back(std::move(key), std::move(value));
    }
    return dict;
  }

  static Tree build_key(const nb::object& key) {
    PyObject* raw = key.ptr();
    if (PyUnicode_Check(raw)) return to_text(key, "a key");
    if ((PyLong_Check(raw) && !PyBool_Check(raw)) || PyArray_IsScalar(raw, Integer)) {
      return to_integer_leaf(checked(PyNumber_Index(raw)));
    }
    fail<TypeError>("a key must be a str or an int, not the ", class_name(key), " ", printed(key));
  }

  std::optional<Tree> build_common_leaf(nb::handle object, std::string& origin) {
    PyObject* raw = object.ptr();
    if (PyArray_CheckExact(raw) || instance<PyArray>(object) != nullptr) {
      origin = PyArray_CheckExact(raw) ? "numpy" : "devferry";
      return build_array(object);
    }
    if (object.is_none()) return Tree();
    if (PyBool_Check(raw)) return raw == Py_True;
    // NumPy's scalars come first, because some of them derive from Python's own types.
    if (PyArray_IsScalar(raw, Generic)) return build_scalar(object);
    if (PyUnicode_Check(raw)) return to_text(object, "a string");
    if (PyLong_Check(raw)) return to_integer_leaf(object);
    if (PyFloat_Check(raw)) return PyFloat_AS_DOUBLE(raw);
    if (PyComplex_Check(raw)) {
      return std::complex<double>(PyComplex_RealAsDouble(raw), PyComplex_ImagAsDouble(raw));
    }
    if (nb::isinstance(object, package().kernel_type)) {
      const nb::bytes code(package().write_kernel(object));
      return Tree::Code{std::string(code.c_str(), code.size())};
    }
    if (!object.type().is(plain_tensor_type_)) {
      if (!is_tensor(object) || is_instance_of(object, "torch.distributed.tensor", "DTensor"))
        return std::nullopt;
      plain_tensor_type_ = nb::borrow(object.type());
    }
    origin = "torch";
    return build_array(object);
  }

  Tree::Shards build_shards(nb::handle boxes) {
    Tree::Shards shards;
    for (const nb::handle box : boxes) {
      shards.push_back({build_foreign_array(box[0]), to_dims(box[1][0], "a shape"),
                        to_dims(box[1][1], "an offset")});
    }
    return shards;
  }

  Array build_foreign_array(nb::handle object) {
    if (PyArray_Check(object.ptr()) && nb::hasattr(object, "_mask")) {
      fail<TypeError>("a masked array would lose its mask; save its data and mask as two leaves");
    }
    if (nb::hasattr(object, "__array__") && nb::hasattr(object, "columns")) {
      fail<TypeError>("a table would lose its columns' names and types; save a dict of them");
    }
    return build_array(object);
  }

  Tree build_scalar(nb::handle object) {
    const nb::object cell = as_ndarray(object);
    const bool is_text = PyUnicode_Check(object.ptr()) || PyBytes_Check(object.ptr());
    if (is_text && nb::len(nb::object(cell[nb::tuple()])) != nb::len(object)) {
      fail<TypeError>("a NumPy string would lose the nulls at its end; save a str or bytes");
    }
    const Array array = build_array(cell);
    return Tree::Scalar{array.dtype(), std::string(static_cast<char*>(array.buffer().pointer()),
                                                   array.layout().nbytes())};
  }

  Array build_array(nb::handle object) {
    std::optional<Imported> imported = try_import_values(object);
    if (!imported) {
      fail<TypeError>(
          "a leaf must be an array, a kernel, None, a bool, a number, a string, a path, an enum or "
          "a dtype, not ",
          class_name(object),
          "; an object can be saved through state_dict() and load_state_dict()");
    }
    Array& array = imported->array;
    if (plain_number_type(imported->dtype) != nullptr) return std::move(array);
    return {array.buffer(), stored_type(imported->dtype), array.layout()};
  }

  /// Describes `dtype` afresh, since its fields may have been renamed in place. Refuses it if a
  /// reader could not rebuild it from its stored name, size and parts.
  const DType& stored_type(const nb::object& dtype) {
    if (type_numbers_.contains(dtype)) return types_[nb::cast<std::size_t>(type_numbers_[dtype])];
    DType type = to_core_dtype(dtype);
    const nb::object restored = to_numpy_dtype(
        DType::custom(type.name(), type.itemsize(), {type.parts().begin(), type.parts().end()}));
    if (!restored.equal(dtype)) {
      fail<TypeError>("dtype ", nb::str(dtype).c_str(), " would come back as ",
                      nb::str(restored).c_str(), "; view the array as that");
    }
    type_numbers_[dtype] = types_.size();
    return types_.emplace_back(std::move(type));
  }

  template <class Build>
  Tree with_path_in_errors(const Build& build_part) const {
    try {
      return build_part();
    } catch (const TypeError& error) {
      fail<TypeError>("cannot save ", path(), ": ", error.what());
    } catch (const BufferError& error) {
      fail<TypeError>("cannot save ", path(), ": ", error.what());
    } catch (const std::invalid_argument& error) {
      fail<std::invalid_argument>("cannot save ", path(), ": ", error.what());
    } catch (nb::python_error& error) {
      // PyTorch and JAX refuse most things with a `RuntimeError`.
      const bool is_unsupported = error.matches(PyExc_TypeError) ||
                                  error.matches(PyExc_BufferError) ||
                                  error.matches(PyExc_RuntimeError);
      if (!is_unsupported && !error.matches(PyExc_ValueError)) throw;
      nb::raise_from(error, is_unsupported ? PyExc_TypeError : PyExc_ValueError,
                     "cannot save %s: %S", path().c_str(), error.value().ptr());
    }
  }

  std::string dotted_name() const {
    std::string name;
    for (std::size_t i = 0; i < path_.size(); ++i) {
      name += concat(i > 0 ? "." : "", detail::key_text(*path_[i]));
    }
    return name;
  }

  std::string path() const { return path_.empty() ? "the tree" : in_quotes(dotted_name()); }

  const bool is_collective_;
  Notes notes_;
  nb::object
      plain_tensor_type_;  ///< That of the last tensor, which the next one is likely to have.
  bool is_in_metadata_ = false;
  int stand_ins_ = 0;              ///< How many are being built, one inside the other.
  std::vector<const Tree*> path_;  ///< The keys from the root to the current node.
  std::vector<DType> types_;       ///< The results of `stored_type`.
  nb::dict type_numbers_;          ///< Maps a NumPy dtype to its index in `types_`.
};

class ObjectBuilder {
 public:
  nb::object build(const Tree& tree) {
    if (const auto* array = tree.get_if<Array>()) return build_array(*array);
    if (const auto* text = tree.get_if<std::string>()) return to_str(*text);
    if (const auto* dict = tree.get_if<Tree::Dict>()) return build_dict(*dict);
    if (const Tree::List* items = detail::items_of(tree)) {
      nb::list list;
      for (const Tree& item : *items) list.append(build(item));
      if (tree.get_if<Tree::Tuple>() != nullptr) return nb::tuple(list);
      return list;
    }
    if (const auto* truth = tree.get_if<bool>()) return nb::bool_(*truth);
    if (const auto* integer = tree.get_if<std::int64_t>()) return nb::int_(*integer);
    if (const auto* real = tree.get_if<double>()) return nb::float_(*real);
    if (const auto* complex = tree.get_if<std::complex<double>>()) {
      return checked(PyComplex_FromDoubles(complex->real(), complex->imag()));
    }
    if (const auto* big = tree.get_if<Tree::BigInteger>()) {
      return checked(PyLong_FromString(big->hex.c_str(), nullptr, 16));
    }
    if (const auto* scalar = tree.get_if<Tree::Scalar>()) {
      const nb::object cell = new_ndarray({}, types_.of(scalar->dtype).numpy);
      std::memcpy(PyArray_DATA(reinterpret_cast<PyArrayObject*>(cell.ptr())), scalar->bytes.data(),
                  scalar->bytes.size());
      return cell[nb::tuple()];
    }
    if (const auto* code = tree.get_if<Tree::Code>()) {
      const nb::bytes bytes(code->bytes.data(), code->bytes.size());
      return package().read_kernel(bytes);
    }
    return nb::none();
  }

 private:
  nb::object build_dict(const Tree::Dict& items) {
    nb::dict dict;
    for (const auto& [key, value] : items) dict[build(key)] = build(value);
    if (dict.size() != items.size()) fail<FormatError>("a checkpoint's dict has a key twice");
    return dict;
  }

  nb::object build_array(const Array& array) {
    return nb::cast(PyArray{buffer_of(array), types_.of(array.dtype()), array.layout()});
  }

  /// Gives all arrays over one buffer the same Python `Buffer`.
  nb::object buffer_of(const Array& array) {
    const std::shared_ptr<detail::Memory>& memory = array.buffer().memory();
    if (memory.use_count() == 1) return wrap(array.buffer());
    nb::object& buffer = buffers_[memory.get()];
    if (!buffer) buffer = wrap(array.buffer());
    return buffer;
  }

  StoredTypes types_;
  std::unordered_map<const void*, nb::object> buffers_;
};

/// Pauses the garbage collector, which would otherwise scan a large tree many times as it grows.
class CollectorPaused {
 public:
  CollectorPaused() = default;
  ~CollectorPaused() {
    if (was_enabled_) PyGC_Enable();
  }
  CollectorPaused(const CollectorPaused&) = delete;
  CollectorPaused& operator=(const CollectorPaused&) = delete;

 private:
  bool was_enabled_ = PyGC_Disable() != 0;
};

}  // namespace

NotedTree to_tree(nb::handle object, bool is_collective) {
  return TreeBuilder(is_collective).build_root(object);
}

nb::object from_tree(const Tree& tree) {
  const CollectorPaused paused;
  return ObjectBuilder().build(tree);
}

const ElementType& StoredTypes::of(const DType& dtype) {
  for (auto [known, end] = known_.equal_range(dtype.name()); known != end; ++known) {
    if (known->second.stored == dtype) return known->second.type;
  }
  ElementType type = ElementType::of(to_numpy_dtype(dtype));
  return known_.emplace(dtype.name(), Known{dtype, std::move(type)})->second.type;
}

nb::object to_str(std::string_view text) {
  return checked(PyUnicode_DecodeUTF8(text.data(), text.size(), "replace"));
}

}  // namespace devferry::python
