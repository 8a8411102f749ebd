#include "hostcopy/simd/kernels.hpp"
#include "hostcopy/simd/lines.hpp"
#include "hostcopy/simd/transpose.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// The compiler lowers generic vectors to whatever the target has. Shuffles with run-time indices
/// and streaming stores have no generic form.
struct Portable {
  using Vector = Lane;
};

}  // namespace

constinit const Kernels kPortableKernels = {
    .name = "portable",
    .narrower = nullptr,
    .shuffle_bytes = kLaneBytes,
    .transposer = simd::transposer<Portable>,
    .shuffle = nullptr,
    .copy = simd::copy<Portable>,
    .stream = nullptr,
    .stream_rows = nullptr,
    .close_rows = nullptr,
    .fence = nullptr,
};

}  // namespace devferry::detail::hostcopy
