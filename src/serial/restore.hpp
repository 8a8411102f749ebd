#pragma once

// One restoring of a checkpoint. The caller says where each leaf goes, by name or into new memory,
// and nothing is read or written until all of that has been checked.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "serial/allocations.hpp"
#include "serial/io/reader.hpp"
#include "serial/selection.hpp"

namespace devferry::detail {

struct RestoreOptions {
  std::optional<std::vector<std::string>> select = std::nullopt;
  bool verify = true;
  bool trust_code = false;
  Casting casting = Casting::Equiv;
  /// Whether a name that only the file or only the target has is a mismatch.
  bool strict = true;
};

/// Where a destination lies within the array that a name stands for.
struct Window {
  Dims whole_shape;
  Dims offset;
};

class Restore {
 public:
  /// Opens the checkpoint, and drops what is not selected.
  Restore(Store& store, const std::filesystem::path& path, const RestoreOptions& options);
  Restore(const Restore&) = delete;
  Restore& operator=(const Restore&) = delete;

  const OpenFiles& files() const { return files_; }
  const Selection& selection() const { return selection_; }

  // Reading into new memory.

  /// See `plan_allocations`.
  void plan(std::vector<std::size_t> leaves, ArrayForm form,
            FunctionRef<void(Allocation)> visit) const;

  /// `buffer` is new, and has the allocation's size.
  void fill(const Allocation& allocation, const Buffer& buffer);

  /// The buffer of an allocation that `is_mapped`. Its checksums are verified by `run`.
  Buffer map(const Allocation& allocation, bool copy_on_write);

  /// Gives every array new memory, as `load` does, and reads it. Returns the tree.
  Tree load(const LoadOptions& options);

  /// Reads a kernel at once. Throws `FormatError` unless the file is trusted.
  Tree::Code read_code(const StoredLeaf& leaf) const;

  // Matching a target by name. Names that are not selected are ignored.

  struct Match {
    const Tree* value = nullptr;
    const StoredLeaf* stored = nullptr;  ///< Null for a plain value.
    bool is_taken = false;
  };

  /// Marks a leaf as one that the target has. If the file lacks it, that is noted, and this returns
  /// null.
  const Match* take(std::string_view name);

  /// Takes an array, checks it against `dst`, and adds the read. Returns whether it did.
  bool fill(std::string_view name, const Array& dst, bool is_fresh,
            const std::optional<Window>& window = std::nullopt);

  /// `reason` follows the name in the error.
  void add_mismatch(std::string_view name, std::string_view reason, bool is_of_type);

  /// Throws one error, which starts with `operation`, for all mismatches.
  void check(std::string_view operation);

  /// Makes the reads that have been added since the last call.
  void run(const Progress& progress);

 private:
  Match* find(std::string_view name);
  void index_names();
  void check_ties();

  struct Matched {
    const StoredLeaf* leaf;  ///< Null if the file has a plain value there.
    Array dst;
  };

  struct Unmatched {
    std::string name;
    Array dst;
  };

  const RestoreOptions options_;
  const Selection selection_;
  OpenFiles files_;
  std::vector<Read> reads_;
  std::vector<std::optional<Buffer>> mappings_;  ///< One for each shard.

  /// Every leaf, in order. Made on first use, since a plain `load` needs no names.
  std::vector<std::pair<std::string, Match>> matches_;
  std::unordered_map<std::string_view, Match*> by_name_;
  std::vector<Matched> matched_;
  std::vector<Unmatched> unmatched_;
  std::vector<std::string> mismatches_;
  bool are_all_of_type_ = true;
};

}  // namespace devferry::detail
