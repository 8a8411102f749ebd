#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "devferry/error.hpp"
#include "devferry/store.hpp"
#include "serial/io/local_file.hpp"

namespace devferry::detail {

/// A source, with the path that messages call it by.
class InputFile {
 public:
  InputFile(std::filesystem::path path, std::unique_ptr<Source> source);
  InputFile(Store& store, const std::filesystem::path& path) : InputFile(path, store.open(path)) {}

  const std::filesystem::path& path() const { return path_; }
  const Source& source() const { return *source_; }
  std::int64_t size() const { return source_->size(); }

  /// Null unless it is a file of this machine's.
  const LocalFile* local() const { return local_; }

  /// Extends `start`, which holds the first bytes of the file, to `nbytes` or the end of the file.
  void read_start(std::string& start, std::int64_t nbytes) const;

  /// Whether its path now names another file, as far as its store can tell.
  bool is_replaced() const;

  [[noreturn]] void refuse(std::string_view reason) const { refuse_file(path_, reason); }

  /// Calls `parse`, and adds the file's name to its errors.
  template <class Parse>
  auto parsing(const Parse& parse) const {
    try {
      return parse();
    } catch (const FormatError& error) {
      refuse(error.what());
    }
  }

 private:
  std::filesystem::path path_;
  std::unique_ptr<Source> source_;
  const LocalFile* local_;
};

/// A store that open checkpoints may keep, in order to open further files later. It must be owned
/// by a `std::shared_ptr`.
class SharedStore : public Store, public std::enable_shared_from_this<SharedStore> {};

/// Opens the files in the folder of another, as a set that may be large.
class SiblingFiles {
 public:
  SiblingFiles(Store& store, const InputFile& sibling);

  /// Whether `open` still works once the caller's store is gone.
  bool outlives_store() const { return local_folder_ || kept_store_; }

  InputFile open(const std::string& name) const;

 private:
  Store* store_;
  std::shared_ptr<Store> kept_store_;
  std::filesystem::path folder_;
  std::shared_ptr<const Descriptor> local_folder_;  ///< Null unless the files are local.
};

}  // namespace devferry::detail
