#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "devferry/array.hpp"

namespace devferry {

namespace detail {
class Handle;
}

/// A handle on arrays that any process of the same user on this machine can open without a copy.
/// Their memory lives while any process has a handle or an array on it, however the others end.
/// Copies of a `Shared` are the same handle. Thread-safe.
class Shared {
 public:
  enum class Access : bool { ReadWrite, ReadOnly };

  /// A short token for `deserialize`, to be sent by any means. It holds the memory until it is
  /// first deserialized, this handle is closed, or this process ends. After that it works only
  /// while this process has a handle on the arrays, and has not closed this one.
  std::string serialize() const;

  /// Takes hold of the memory at once. If that fails, `open` tries again and throws.
  static Shared deserialize(std::string_view token);

  /// The arrays, over the shared memory. Throws `DeviceError` if that is gone or out of reach, and
  /// `FormatError` for a damaged token.
  std::vector<Array> open(Access access = Access::ReadWrite) const;

  /// What was given to `share`. Throws as `open` does.
  std::string metadata() const;

  /// Gives up the hold of this handle, and of its tokens. Arrays that were opened stay valid.
  void close() const;

  // For devferry's own use.
  explicit Shared(std::shared_ptr<detail::Handle> handle) : handle_(std::move(handle)) {}
  detail::Handle& handle() const { return *handle_; }

 private:
  std::shared_ptr<detail::Handle> handle_;
};

/// Arrays in shareable memory stay where they are, and the others are copied there. Elements that
/// share memory still do. It waits for pending work on the arrays; later writes are the caller's to
/// synchronize. Throws `DeviceError` for a device whose memory cannot be shared.
Shared share(std::span<const Array> arrays, std::string metadata = {});

}  // namespace devferry
