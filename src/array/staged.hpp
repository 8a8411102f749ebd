#pragma once

#include <cstdint>

#include "layout/plan.hpp"
#include "runtime/access.hpp"

namespace devferry::detail {

/// Runs `Route::Staged`, and blocks until it is complete. Piece by piece, a source device packs its
/// elements and downloads them, the host rearranges them, and a destination device uploads and
/// unpacks them; the steps of neighbouring pieces overlap. A conversion is part of the step that
/// lets the narrower type cross the links.
void copy_staged(const CopyPlan& plan, const Memory& dst, const Memory& src, Writing& writing);

/// Runs `Route::Peer` for a plan that is not linear, and blocks until it is complete. Piece by
/// piece, one device packs its elements and sends them to the other, which unpacks them.
void copy_between_peers(const CopyPlan& plan, const Memory& dst, const Memory& src,
                        Writing& writing);

/// The most device memory that `copy_between_peers` uses for staging.
std::int64_t peer_staging_bytes(const CopyPlan& plan);

/// An estimate of the staging memory that `copy_staged` uses, on the host and devices together.
/// Never above 64 MiB.
std::int64_t staging_bytes(const CopyPlan& plan, const Memory& dst, const Memory& src);

}  // namespace devferry::detail
