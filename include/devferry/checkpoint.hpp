#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "devferry/array.hpp"
#include "devferry/casting.hpp"
#include "devferry/placement.hpp"
#include "devferry/store.hpp"
#include "devferry/tree.hpp"

// Every call in this header blocks until it is complete. A queue given in a placement chooses the
// device, and the call still blocks. File system failures throw
// `std::filesystem::filesystem_error`, and a damaged file throws `FormatError`. Each function has
// an overload that takes its path in a `Store`.

namespace devferry {

namespace detail {
class OpenCheckpoint;
}

using Metadata = std::map<std::string, std::string>;

/// A callback that receives the number of bytes done and the total. It is called on the calling
/// thread: at the start, about every 64 MiB, and at the end. It may throw to cancel the operation.
using Progress = std::function<void(std::int64_t done, std::int64_t total)>;

/// The processes that save one checkpoint together.
struct Group {
  int rank = 0;
  int size = 1;
  /// Sends this rank's bytes to all, and returns every rank's, in order. Their lengths differ. A
  /// background save calls it on its own thread, so it must use a communicator that the program
  /// does not, such as one from `MPI_Comm_dup`. A group of one needs none.
  std::function<std::vector<std::string>(const std::string&)> all_gather = nullptr;
};

struct SaveOptions {
  /// Keys may not start with "devferry.".
  Metadata metadata = {};
  /// Whether to wait until the file would survive a power failure.
  bool durable = true;
  Progress progress = nullptr;
  /// Makes the path a folder in Hugging Face's layout: an index, and numbered files that each hold
  /// at most this many bytes of data, or one larger array. It is replaced whole or not at all.
  std::optional<std::int64_t> max_shard_size = std::nullopt;
  /// Makes the save collective, and the path a folder with a file for each rank. The checkpoint is
  /// the union of the ranks' trees, with each `Shard` put in its place. What several ranks have is
  /// written once. A failure on one rank throws on all.
  std::optional<Group> group = std::nullopt;
};

struct LoadOptions {
  /// Overrides the device and memory kind that each array was saved from.
  Placement placement = {};
  /// Whether the file may hold kernels, which run as native code once they are launched.
  bool trust_code = false;
  Progress progress = nullptr;
  /// Called with a warning that says where data was loaded instead, if the device or memory kind
  /// that it was saved from is not available.
  std::function<void(const std::string&)> warn = nullptr;
  /// The dotted names of the leaves or branches to read. The result has only those. A list or tuple
  /// that loses items becomes a dict by index.
  std::optional<std::vector<std::string>> select = std::nullopt;
  /// The floating-point type to which floating-point arrays are converted as they are read.
  std::optional<DType> dtype = std::nullopt;
  /// A template. The result has its containers, and new arrays with the types, order of axes and
  /// placement of its arrays. The file must fit it as for `load_into` with `Casting::SameKind`.
  std::optional<Tree> like = std::nullopt;
  /// Gives read-only `cpu` arrays over the file's pages. Using them after the file has been
  /// truncated raises `SIGBUS`.
  bool mmap = false;
  /// False skips the checksums, and reads a checkpoint that another program rewrote as a plain
  /// file.
  bool verify = true;
};

/// The fields that `LoadOptions` has too mean the same here.
struct LoadIntoOptions {
  Casting casting = Casting::Equiv;
  /// False skips the names that only the file or only the target has.
  bool strict = true;
  bool trust_code = false;
  Progress progress = nullptr;
  /// The target's other leaves are left as they are.
  std::optional<std::vector<std::string>> select = std::nullopt;
  bool verify = true;
};

/// Writes a safetensors file with checksums, and replaces `path` atomically. Arrays that share
/// elements will share them again when loaded. Throws `std::invalid_argument` if two leaves have
/// the same dotted name, or if the tree is more than 100 levels deep.
void save(const std::filesystem::path& path, const Tree& tree, const SaveOptions& options = {});
void save(Store& store, const std::filesystem::path& path, const Tree& tree,
          const SaveOptions& options = {});

/// Reads a file or folder that `save` wrote, with shards put together as whole arrays. Also reads
/// any other safetensors file, a shard index, or the folder that holds an index; these give a dict
/// keyed by tensor name.
Tree load(const std::filesystem::path& path, const LoadOptions& options = {});
Tree load(Store& store, const std::filesystem::path& path, const LoadOptions& options = {});

/// Fills the arrays of `target` by dotted name, and returns `target` with the file's other leaves.
/// Names, shapes and types are checked before anything is written: one `std::invalid_argument`
/// lists every mismatch, and is a `TypeError` if only types differ. The file may lack an array that
/// is the same memory as one that it has. A `Shard` reads only its box. Damaged bytes are never
/// written, but a failure may leave the target partly filled.
Tree load_into(const std::filesystem::path& path, const Tree& target,
               const LoadIntoOptions& options = {});
Tree load_into(Store& store, const std::filesystem::path& path, const Tree& target,
               const LoadIntoOptions& options = {});

/// A file whose arrays are read on demand. A cheap, thread-safe handle; the file stays open until
/// `close`, or until the last handle and entry are gone.
class Checkpoint {
 public:
  /// An array in the file, or a slice of one. Reading touches and verifies only the blocks that
  /// hold its elements.
  class Entry {
   public:
    const DType& dtype() const { return dtype_; }
    const Dims& shape() const { return layout_.shape(); }

    /// NumPy's basic indexing. Reads nothing.
    Entry index(std::initializer_list<Index> indices) const {
      return with(dtype_, layout_.index(indices));
    }

    /// Reads the elements into a new array in C order, placed as `load` would place it.
    Array read(const Placement& placement = {},
               const std::function<void(const std::string&)>& warn = nullptr,
               const Progress& progress = nullptr) const;

    /// The same, but converts to `dtype` while reading, as `Casting::Unsafe` allows.
    Array read(const DType& dtype, const Placement& placement = {},
               const std::function<void(const std::string&)>& warn = nullptr,
               const Progress& progress = nullptr) const;

    /// Reads the elements into `dst`, which must have the same shape and type, and may have any
    /// layout and device. Damaged bytes are never written to `dst`, but a failure may leave it
    /// partly written.
    void read_into(const Array& dst, const Progress& progress = nullptr) const;

    /// The same, but converts to the type of `dst` while reading, as `copy` does.
    void read_into(const Array& dst, Casting casting, const Progress& progress = nullptr) const;

    // For devferry's own use.
    const Layout& layout() const { return layout_; }
    Entry with(DType dtype, Layout layout) const {
      return {file_, leaf_, std::move(dtype), std::move(layout)};
    }

   private:
    friend class Checkpoint;
    Entry(std::shared_ptr<detail::OpenCheckpoint> file, std::size_t leaf, DType dtype,
          Layout layout)
        : file_(std::move(file)),
          leaf_(leaf),
          dtype_(std::move(dtype)),
          layout_(std::move(layout)) {}

    std::shared_ptr<detail::OpenCheckpoint> file_;
    std::size_t leaf_;
    DType dtype_;
    Layout layout_;
  };

  /// The dotted names of the arrays, in the tree's order.
  const std::vector<std::string>& names() const;
  bool contains(std::string_view name) const;

  /// Throws `std::out_of_range` if no array has that name.
  Entry at(std::string_view name) const;

  const Metadata& metadata() const;

  /// Closes the file. Reads in progress finish, and later ones throw `std::invalid_argument`.
  void close() const;

  // For devferry's own use.
  explicit Checkpoint(std::shared_ptr<detail::OpenCheckpoint> file) : file_(std::move(file)) {}

 private:
  std::shared_ptr<detail::OpenCheckpoint> file_;
};

/// Reads and checks the header of anything that `load` accepts. Touches no device.
Checkpoint open(const std::filesystem::path& path);
Checkpoint open(const std::filesystem::path& path, bool verify);
Checkpoint open(Store& store, const std::filesystem::path& path, bool verify = true);

}  // namespace devferry
