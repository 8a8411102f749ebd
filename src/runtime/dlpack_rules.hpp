#pragma once

// A back end's part in DLPack: its device types and its rules for streams.

#include <cstdint>
#include <memory>
#include <optional>

#include "devferry/buffer.hpp"
#include "devferry/detail/small_vector.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail {

namespace dlpack {

inline constexpr std::int32_t kCpu = 1;
inline constexpr std::int32_t kCuda = 2;
inline constexpr std::int32_t kCudaHost = 3;
inline constexpr std::int32_t kOpenCl = 4;
inline constexpr std::int32_t kCudaManaged = 13;
inline constexpr std::int32_t kOneApi = 14;

/// `DLDevice`. By default, the host.
struct DeviceId {
  std::int32_t type = kCpu;
  std::int32_t index = 0;

  friend bool operator==(const DeviceId&, const DeviceId&) = default;
};

using DeviceIds = SmallVector<DeviceId, 2>;

/// Who waits for devferry's pending work on exported memory.
struct Waiter {
  bool is_needed = true;
  std::shared_ptr<Stream> stream = nullptr;  ///< The consumer's. Without one, the caller waits.
};

/// What to tell a producer before it exports.
struct Request {
  std::optional<std::int64_t> stream = std::nullopt;  ///< Its work has to come before this one's.
  std::shared_ptr<const void> scope = nullptr;        ///< Held by the thread while it exports.
};

}  // namespace dlpack

/// As it stands, the rules of a back end that can share only what the host can reach.
class DlpackRules {
 public:
  virtual ~DlpackRules() = default;

  /// The devices that describe `buffer`, the usual one first. None if DLPack has no name for it.
  virtual dlpack::DeviceIds devices_of(const Buffer& buffer) const;

  /// `stream` is the consumer's, as DLPack numbers it. Throws `BufferError` if the back end's
  /// streams have no numbers, and `std::invalid_argument` for a bad one.
  virtual dlpack::Waiter waiter_for(const Buffer& buffer, std::optional<std::int64_t> stream) const;

  // For imports, in the order of their use. `id` has one of the back end's `Backend::dlpack_types`.

  virtual dlpack::Request request_for(dlpack::DeviceId /*id*/) const { return {}; }

  /// All of the memory that a tensor's `data` stands for, if that is a handle and not an address.
  virtual std::optional<Buffer> import_handle(void* /*data*/,
                                              const std::shared_ptr<const void>& /*owner*/) const {
    return std::nullopt;
  }

  /// The device that holds the address `first`, which is null for an empty tensor.
  virtual Device device_holding(dlpack::DeviceId id, const void* first) const;

  /// Orders later use of `imported` after its producer's work.
  virtual void follow_producer(dlpack::DeviceId /*id*/, const Buffer& /*imported*/) const {}
};

}  // namespace devferry::detail
