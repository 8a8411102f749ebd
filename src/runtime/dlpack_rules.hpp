#pragma once

// A back end's part in DLPack: its device types and its rules for streams.

#include <cstdint>
#include <memory>
#include <optional>

#include "devferry/buffer.hpp"
#include "devferry/detail/small_vector.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail {

/// A stream of another library, as DLPack numbers it.
struct NumberedStream {
  std::int64_t number = 0;
  /// Keeps the stream valid. If it is null, the stream may be destroyed once the call returns.
  std::shared_ptr<const void> owner = nullptr;

  /// The owner of a stream that is known to outlive the memory.
  static std::shared_ptr<const void> no_owner_needed() {
    static const char kMark = 0;
    return {std::shared_ptr<void>(), &kMark};
  }
};

namespace dlpack {

inline constexpr std::int32_t kCpu = 1;
inline constexpr std::int32_t kCuda = 2;
inline constexpr std::int32_t kCudaHost = 3;
inline constexpr std::int32_t kOpenCl = 4;
inline constexpr std::int32_t kCudaManaged = 13;
inline constexpr std::int32_t kOneApi = 14;

/// The equivalent of `DLDevice`. The default value is the host.
struct DeviceId {
  std::int32_t type = kCpu;
  std::int32_t index = 0;

  friend bool operator==(const DeviceId&, const DeviceId&) = default;
};

using DeviceIds = SmallVector<DeviceId, 2>;

/// Says who waits for pending work on exported memory.
struct Waiter {
  bool is_needed = true;
  /// The consumer's stream, valid during the export. If null, the caller waits.
  std::shared_ptr<Stream> stream = nullptr;
  /// What devferry's later work is ordered with, for as long as the consumer has the memory.
  std::shared_ptr<Stream> followed = nullptr;
};

/// What the importer knows about the two sides, which DLPack itself does not tell.
struct Parties {
  /// The stream on which the producer uses the memory. If there is none, it could be any.
  std::optional<NumberedStream> producer = std::nullopt;
  /// The producer never writes the memory again, nor lets anyone else.
  bool is_immutable = false;
  /// The queue that is about to use the memory.
  const Queue* queue = nullptr;
};

/// What to tell a producer before it exports, and how to order the memory's use afterwards.
struct Request {
  /// The stream to pass to the producer, which must order its own work before that stream's.
  std::optional<std::int64_t> stream = std::nullopt;
  std::shared_ptr<Stream> asked = nullptr;  ///< That stream, valid during the import.
  /// What devferry's work on the memory is ordered with, in both directions.
  std::shared_ptr<Stream> followed = nullptr;
  /// The importing thread holds this while the producer exports.
  std::shared_ptr<const void> scope = nullptr;
};

}  // namespace dlpack

/// A back end's DLPack rules. The base class implements those of a back end that can share only
/// host-accessible memory.
class DlpackRules {
 public:
  virtual ~DlpackRules() = default;

  /// The DLPack devices that can describe `buffer`, with the usual one first. Empty if there is
  /// none.
  virtual dlpack::DeviceIds devices_of(const Buffer& buffer) const;

  /// Decides who waits for pending work on `buffer`, when it is exported under `id` to a consumer
  /// on `stream`. Throws `BufferError` if the back end's streams have no numbers, and
  /// `std::invalid_argument` for an invalid number.
  virtual dlpack::Waiter waiter_for(const Buffer& buffer, dlpack::DeviceId id,
                                    const std::optional<NumberedStream>& stream) const;

  // An import calls the following in this order. The type of `id` is one of the back end's
  // `Backend::dlpack_types`.

  virtual dlpack::Request request_for(dlpack::DeviceId /*id*/,
                                      const dlpack::Parties& /*parties*/) const {
    return {};
  }

  /// If a tensor's `data` is a handle rather than an address, returns a buffer over all of the
  /// handle's memory.
  virtual std::optional<Buffer> import_handle(void* /*data*/,
                                              const std::shared_ptr<const void>& /*owner*/) const {
    return std::nullopt;
  }

  /// The device that holds the address `first`, which is null for an empty tensor.
  virtual Device device_holding(dlpack::DeviceId id, const void* first) const;
};

}  // namespace devferry::detail
