#pragma once

// The manifest of a folder that several ranks saved. See docs/checkpoint-format.md. The parser
// accepts any input and throws only `FormatError`.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "devferry/checkpoint.hpp"
#include "runtime/memory.hpp"
#include "serial/format/split.hpp"

namespace devferry::detail {

inline constexpr const char* kManifestName = "devferry.sharded.json";

/// Readers open up to this many files at once, so that a later save cannot take them away. Beyond
/// that, every rank opening every file would swamp a shared file system.
inline constexpr std::size_t kMaxOpenedAtOnce = 32;

struct RankFile {
  std::string name;
  std::string seal;  ///< Its `Header::seal`.
};

/// An array whose boxes lie in several files.
struct SplitArray {
  std::string name;
  std::size_t split = 0;  ///< An index into `ShardedManifest::splits`.
  DType dtype;
  SavedPlacement place;
  Dims axis_order = {};
};

/// A dotted name, and an index into a list of the manifest.
using NumberedName = std::pair<std::string, std::size_t>;

struct ShardedManifest {
  std::vector<RankFile> files;
  /// Each makes up its array, and its holders are indices into `files`. Arrays that are cut alike
  /// share one, which keeps the manifest of a large job small.
  std::vector<BoxSplit> splits;
  std::vector<SplitArray> arrays;
  /// Further names of `arrays`.
  std::vector<NumberedName> ties;
  /// The arrays and kernels that lie whole in one of `files`, under their own names.
  std::vector<NumberedName> whole;
  /// Has null for each name in the three lists above.
  Tree tree;
  Tree notes;
  Metadata metadata;
};

/// The name of a box in a file that has several boxes of that array. The only box of an array has
/// the array's own name.
std::string name_of_box(std::string_view array, std::span<const std::int64_t> offset);

/// Whether a JSON file is meant to be a manifest, going by its first bytes.
bool is_sharded_manifest(std::string_view start);

/// Without `verify`, the text need not match its checksum.
ShardedManifest parse_sharded_manifest(std::string_view text, bool verify = true);

/// Throws `std::invalid_argument` if the text is too long for a reader.
std::string to_json(const ShardedManifest& manifest);

/// Throws `std::invalid_argument` unless every listed name is a null leaf of the tree, and no two
/// leaves or entries have the same name.
void check_names(const ShardedManifest& manifest);

}  // namespace devferry::detail
