#pragma once

// Arrays whose boxes lie in several files, presented as the tensors of one file. The code above the
// reader treats them like any other tensors, and the reader has their reads cut up here.

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "serial/format/sharded_manifest.hpp"
#include "serial/io/reader.hpp"
#include "support/fork.hpp"

namespace devferry::detail {

/// Thread-safe.
class Assembly {
 public:
  /// Opens the file of that number. Several threads may call it at once.
  using Opener = std::function<ShardFile(std::size_t file)>;

  /// Files are opened when they are first needed, `depth` at a time.
  Assembly(std::vector<BoxSplit> splits, std::vector<SplitArray> arrays, std::size_t file_count,
           Opener opener, int depth);

  /// The header of a file that had each array as a tensor.
  Header header() const;

  /// The leaf for all of a tensor of `header`.
  StoredLeaf whole_array(std::size_t tensor) const;

  /// The number of boxes in a tensor of `header`.
  std::size_t box_count(std::size_t tensor) const { return splits_[arrays_[tensor].split].size(); }

  /// Opens those files, if need be.
  void open(std::vector<std::size_t> files) const;

  /// Opens every file, and returns them all.
  ShardFiles open_all() const;

  /// The file of that number, which must be open.
  std::shared_ptr<const ShardFile> file(std::size_t number) const;

  /// The leaf of that name in an open file. Throws `FormatError` if there is none.
  const StoredLeaf& leaf_in(std::size_t file, std::string_view name) const;

  /// Whether checksums show that two tensors of `header` have different values. It compares the
  /// boxes that both have, and opens no files for that but those of the first.
  bool are_known_to_differ(std::size_t a, std::size_t b) const;

  /// Appends to `out` the reads of real files that do the work of `reads`. Each of those must read
  /// a basic index of an array, or all of it as one row.
  void cut_up(std::span<const Read* const> reads, std::vector<Read>& out) const;

 private:
  struct Opened {
    ShardFile file;
    std::unordered_map<std::string_view, const StoredLeaf*> leaves = {};
  };

  std::shared_ptr<const Opened> opened(std::size_t file) const;
  const StoredLeaf& leaf_of_box(const SplitArray& array, const SplitBox& box) const;

  const std::vector<BoxSplit> splits_;
  const std::vector<SplitArray> arrays_;
  const Opener opener_;
  const int depth_;
  mutable Mutex mutex_;
  mutable std::vector<std::shared_ptr<const Opened>> files_;  ///< Each is set only once.
};

}  // namespace devferry::detail
