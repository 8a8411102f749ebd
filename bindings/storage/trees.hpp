#pragma once

// Python's containers and values to the core's `Tree`, and back.

#include <string>
#include <unordered_map>

#include "bindings/common/numpy.hpp"
#include "devferry/tree.hpp"

namespace devferry::python {

struct NotedTree {
  Tree tree;
  Tree notes;  ///< See `Notes::finish`.
};

/// Arrays are viewed, not copied. Throws `TypeError`, with its dotted name, for an unsupported
/// leaf.
NotedTree to_tree(nb::handle object, bool is_collective);

nb::object from_tree(const Tree& tree);

/// NumPy's dtypes for stored types, each looked up once.
class StoredTypes {
 public:
  const ElementType& of(const DType& dtype);

 private:
  struct Known {
    DType stored;
    ElementType type;
  };
  std::unordered_multimap<std::string, Known> known_;
};

/// Converts to `str`, replacing bytes that are not UTF-8. Only a file's path can have those.
nb::object to_str(std::string_view text);

}  // namespace devferry::python
