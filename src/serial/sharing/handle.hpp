#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "serial/sharing/contents.hpp"
#include "support/fork.hpp"

namespace devferry::detail {

/// The state behind a `Shared`. It has contents, or a token that could not be claimed, or is
/// closed.
class Handle {
 public:
  explicit Handle(std::shared_ptr<const SharedContents> contents)
      : contents_(std::move(contents)) {}
  explicit Handle(std::string token) : unclaimed_(std::move(token)) {}

  /// Claims them if need be. Throws `DeviceError` if that fails, or if the handle is closed.
  std::shared_ptr<const SharedContents> contents();

  /// An unclaimed token is passed on as it is, so that it can go through another machine. A token
  /// without a ticket holds nothing, and is the same each time.
  std::string serialize(bool with_ticket);

  /// Another handle on the same contents, which is closed separately.
  std::shared_ptr<Handle> clone();

  void close();

  /// Such as "3 arrays in 4096 bytes", or "closed".
  std::string describe();

 private:
  void check_open() const;

  Mutex mutex_;
  std::shared_ptr<const SharedContents> contents_;
  std::optional<std::string> unclaimed_;
  std::optional<std::uint64_t> offer_;
};

}  // namespace devferry::detail
