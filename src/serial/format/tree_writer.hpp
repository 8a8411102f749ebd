#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "devferry/tree.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// Appends trees to a manifest, and numbers the dtypes that they use.
class TreeWriter {
 public:
  explicit TreeWriter(std::string& json) : json_(json) {}

  /// `put_stored` appends the node of each array and kernel.
  void put_tree(const Tree& tree, FunctionRef<void(const Tree&)> put_stored);

  /// Appends a comma, and a field that holds the tree with null for each array and kernel.
  void put_values(std::string_view field, const Tree& tree);

  std::size_t number_of(const DType& dtype);

  /// Appends the list of the dtypes that have been numbered.
  void put_dtypes();

 private:
  void put_value(const Tree& leaf);
  void put_dtype(const DType& dtype);

  std::string& json_;
  std::vector<DType> dtypes_;
  std::unordered_multimap<std::string, std::size_t> numbers_;
};

}  // namespace devferry::detail
