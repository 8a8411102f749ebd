#pragma once

// The CUDA streams that PyTorch and CuPy are using on this thread. No protocol reports them, but
// those libraries' users expect every call to be ordered with them. Neither library is imported or
// initialized for this.

#include <optional>
#include <span>
#include <vector>

#include "bindings/common/python.hpp"
#include "devferry/buffer.hpp"
#include "runtime/dlpack_rules.hpp"

namespace devferry::python {

inline bool is_cuda(const Device& device) { return device.backend() == "cuda"; }

/// A library's current stream on the GPU `index`, or on its current GPU. `nullopt` if the library
/// is not in use.
std::optional<detail::NumberedStream> torch_stream(std::optional<int> index);
std::optional<detail::NumberedStream> cupy_stream(std::optional<int> index);

/// The stream `number`, with an owner if it is one of those libraries' current streams.
detail::NumberedStream identify_stream(const Buffer& buffer, std::int64_t number);

/// The streams on which those libraries would now use `buffer`: the ones that the user has
/// selected, or else the default stream. Empty if neither library is in use, or `buffer` is not
/// CUDA's.
detail::Streams current_streams(const Buffer& buffer);

/// Whether one of those libraries' current streams is under graph capture. Any thread may ask, with
/// or without the GIL, even from a destructor.
bool is_current_stream_capturing() noexcept;

/// If another library has the bytes of `buffer`, orders devferry's work on them with
/// `current_streams` too, because the user may have changed streams since the exchange.
void follow_current_streams(const Buffer& buffer);

/// The same for each buffer, with one lookup of the streams for each GPU.
void follow_current_streams_of_each(std::span<const Buffer> buffers);

}  // namespace devferry::python
