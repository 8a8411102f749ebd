#pragma once

// Decides which new memory stored arrays need, and where in it each lies. Arrays that shared memory
// share it again wherever their new form allows.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "serial/io/open_files.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// The layouts that new arrays may have.
enum class Arrangement : std::uint8_t {
  AsStored,  ///< The file's own.
  AsSaved,   ///< With the order of axes that they were saved from.
  /// Like `AsSaved`, in the host's byte order, with aligned elements and no negative stride.
  AsSavedRegular,
  Contiguous,  ///< In C order and the host's byte order. Only equal arrays share memory.
};

struct ArrayForm {
  Arrangement arrangement = Arrangement::AsStored;
  /// The type to which floating-point arrays are converted.
  std::optional<DType> floats = std::nullopt;
  /// Whether to use the file's own pages wherever they have the right arrangement.
  bool maps = false;
  /// Whether only some of the file's leaves are wanted, so that a tensor may have unused parts.
  bool is_partial = false;
};

struct NewArray {
  std::size_t leaf = 0;  ///< An index into `Contents::leaves`.
  DType dtype;
  Layout layout;
};

/// One new buffer. It is filled by reading the elements `stored` of a tensor into `filled`.
struct Allocation {
  std::size_t shard = 0;
  std::size_t tensor = 0;
  DType stored_dtype;
  Layout stored;
  DType dtype;
  Layout filled;  ///< Contiguous. Any bytes before it are alignment padding.
  std::vector<NewArray> arrays = {};
  /// Whether the buffer is to be the pages that hold `stored`, so that nothing is copied.
  bool is_mapped = false;

  std::int64_t nbytes() const { return filled.offset() + filled.nbytes(); }
};

/// Throws `TypeError` if `floats` is set to another kind of type.
void require_float_type(const std::optional<DType>& floats);

/// The type that `ArrayForm::floats` gives a leaf. Throws `TypeError` if it cannot be converted.
DType converted_type(const StoredLeaf& leaf, const std::optional<DType>& floats);

/// Calls `visit` with each allocation for those of `files.contents.leaves`, which must be arrays.
/// Throws `TypeError` for a conversion that is not possible.
void plan_allocations(const OpenFiles& files, std::vector<std::size_t> leaves,
                      const ArrayForm& form, FunctionRef<void(Allocation)> visit);

}  // namespace devferry::detail
