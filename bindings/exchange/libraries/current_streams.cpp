#include "bindings/exchange/libraries/current_streams.hpp"

#include <algorithm>
#include <array>
#include <exception>
#include <map>
#include <utility>

#include "backends/cuda/exchange.hpp"
#include "bindings/common/arguments.hpp"
#include "bindings/common/foreign.hpp"
#include "bindings/common/gil.hpp"
#include "runtime/device_state.hpp"
#include "runtime/foreign_work.hpp"
#include "runtime/memory.hpp"

namespace devferry::python {
namespace {

namespace cuda = detail::cuda;
using detail::NumberedStream;

/// A function of a module, or null if the module is absent or still being imported.
nb::object find_function(const char* module, const char* name) {
  const nb::handle loaded = find_module(module);
  return loaded ? find_attribute(loaded, name) : nb::object();
}

bool is_default(const NumberedStream& stream) {
  return std::cmp_less_equal(stream.number, cuda::kPerThreadStream);
}

std::vector<NumberedStream> streams_of_libraries(const Buffer& buffer) {
  std::optional<int> index;
  if (cuda::device_of_streams(buffer)) index = buffer.device().state().info().index;
  std::vector<NumberedStream> streams;
  for (const auto library_stream : {torch_stream, cupy_stream}) {
    if (auto stream = library_stream(index)) streams.push_back(*std::move(stream));
  }
  return streams;
}

}  // namespace

std::optional<NumberedStream> torch_stream(std::optional<int> index) {
  const nb::object is_initialized = find_function("torch.cuda", "is_initialized");
  if (!is_initialized || !is_initialized().is(Py_True)) return std::nullopt;
  // A build for AMD's GPUs has the same functions, with another vendor's streams.
  if (!find_function("torch.version", "hip").is_none()) return std::nullopt;
  const nb::object current = find_function("torch.cuda", "current_stream");
  const nb::object stream = index ? current(*index) : current();
  const std::int64_t handle = to_integer(stream.attr("cuda_stream"), "a stream's handle");
  // PyTorch never destroys its own streams. It numbers an external one by its handle.
  const bool is_external = to_integer(stream.attr("stream_id"), "a stream's id") == handle;
  return NumberedStream{handle, is_external ? nullptr : NumberedStream::no_owner_needed()};
}

std::optional<NumberedStream> cupy_stream(std::optional<int> index) {
  const nb::object current = find_function("cupy.cuda", "get_current_stream");
  if (!current) return std::nullopt;
  const nb::object stream = index ? current(*index) : current();
  const bool is_external = is_instance_of(stream, "cupy.cuda", "ExternalStream");
  return NumberedStream{to_integer(stream.attr("ptr"), "a stream's handle"),
                        is_external ? nullptr : keep_alive(stream)};
}

NumberedStream identify_stream(const Buffer& buffer, std::int64_t number) {
  if (!is_cuda(buffer.device()) || is_default({number})) return {number};
  for (NumberedStream& stream : streams_of_libraries(buffer)) {
    if (stream.number == number && stream.owner) return std::move(stream);
  }
  return {number};
}

detail::Streams current_streams(const Buffer& buffer) {
  if (!is_cuda(buffer.device())) return {};
  std::vector<NumberedStream> numbered = streams_of_libraries(buffer);
  if (numbered.empty()) return {};
  std::erase_if(numbered, is_default);
  if (numbered.empty()) numbered.push_back({cuda::kLegacyStream});
  detail::Streams streams;
  for (const NumberedStream& stream : numbered) {
    streams.push_back(cuda::lasting_stream(cuda::device_of_streams(buffer), stream));
  }
  return streams;
}

bool is_current_stream_capturing() noexcept {
  if (!nb::is_alive() || PyGILState_GetThisThreadState() == nullptr) return false;
  const GilHeld gil;
  const nb::error_scope pending_error;
  try {
    return std::ranges::any_of(std::array{torch_stream, cupy_stream}, [](auto library_stream) {
      const std::optional<NumberedStream> stream = library_stream(std::nullopt);
      return stream && !is_default(*stream) &&
             cuda::stream_now(std::nullopt, stream->number)->is_capturing();
    });
  } catch (const std::exception&) {
    return false;
  }
}

void follow_current_streams(const Buffer& buffer) { follow_current_streams_of_each({&buffer, 1}); }

void follow_current_streams_of_each(std::span<const Buffer> buffers) {
  // Pinned and managed memory take the streams of the current GPU, and other memory its own GPU's.
  std::map<std::pair<const detail::DeviceState*, MemoryKind>, detail::Streams> known;
  for (const Buffer& buffer : buffers) {
    for (const Buffer& lent : detail::find_on_loan(buffer)) {
      if (!lent.device().state().is_usable()) continue;
      const auto [streams, is_new] = known.try_emplace({&lent.device().state(), lent.kind()});
      if (is_new) streams->second = current_streams(lent);
      for (const std::shared_ptr<detail::Stream>& stream : streams->second) {
        detail::follow(lent, stream);
      }
    }
  }
}

}  // namespace devferry::python
