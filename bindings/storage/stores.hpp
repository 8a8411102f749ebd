#pragma once

// The package's stores, for file objects and URLs, as the core's. `_stores.py` specifies them.

#include <filesystem>
#include <memory>

#include "bindings/common/python.hpp"
#include "devferry/store.hpp"

namespace devferry::python {

/// A path in a store.
class Location {
 public:
  /// `pair` holds a store, or `None` for the local one, and a path.
  explicit Location(nb::handle pair);

  Store& store() const { return *store_; }
  const std::shared_ptr<Store>& shared_store() const { return store_; }
  const std::filesystem::path& path() const { return path_; }

 private:
  std::shared_ptr<Store> store_;
  std::filesystem::path path_;
};

}  // namespace devferry::python
