#pragma once

#include <cstddef>
#include <cstdint>

#include "hostcopy/simd/kernels.hpp"
#include "hostcopy/tiling.hpp"
#include "layout/plan.hpp"

namespace devferry::detail::hostcopy {

/// Where one part of a plan lies.
struct Place {
  Offsets at;
  std::size_t shape;  ///< An index into `list_shapes`.
  std::int64_t track;
};

/// The order in which the parts of a plan are copied. Parts are small, so it is the order that
/// makes memory accesses long. The walk sweeps along the source for the width of a band, moves one
/// part along the destination, and sweeps again.
///
/// Each position within a sweep is a track. Consecutive parts on one track continue each other's
/// destination rows, wherever the layout allows.
class Walk {
 public:
  Walk() = default;
  Walk(const CopyPlan& plan, const Cuts& cuts, std::int64_t max_tracks);

  /// The number of positions. A few may hold no part, because the last band can be narrower.
  std::int64_t size() const { return size_; }
  std::int64_t tracks() const { return tracks_; }

 private:
  friend class Cursor;

  struct Loop {
    std::int64_t count = 1;
    Offsets step = {0, 0};
    std::int64_t track_step = 0;
    std::size_t last_shape = 0;  ///< The bit that marks the last part along the axis, if any.
  };
  using Loops = SmallVector<Loop, 8>;

  /// Moves the loops of a sweep from `unplaced` to `loops_`, and returns the loop over bands.
  Loop place_sweep(const CopyPlan& plan, Loops& unplaced, std::int64_t max_tracks);

  Loops loops_;                       ///< Innermost first. The last one steps over bands.
  std::size_t banded_loop_ = 0;       ///< The loop along the axis that is divided into bands.
  std::int64_t last_band_width_ = 0;  ///< Its count in the last band.
  std::int64_t size_ = 1;
  std::int64_t tracks_ = 1;
};

/// Visits the parts of a walk in order.
class Cursor {
 public:
  /// Starts at the first part at or after `position`.
  Cursor(const Walk& walk, std::int64_t position);

  void advance();

  bool at_end() const { return position_ >= walk_->size(); }
  std::int64_t position() const { return position_; }
  const Place& place() const { return place_; }

 private:
  /// Computes the place of the current position. Returns false if that holds no part.
  bool locate();

  const Walk* walk_;
  SmallVector<std::int64_t, 8> indices_;
  std::int64_t position_;
  Place place_{};
};

}  // namespace devferry::detail::hostcopy
