#pragma once

// How a process gets hold of what another one offers.
//
// Only a Unix socket can pass descriptors between unrelated processes without the right to trace
// them. The sender listens at a random abstract address, which is no file and ends with the
// process. Each side asks the kernel who the other is, and speaks only to its own user.
//
//   receiver   a `Claim`
//   sender     `Reply`s with the segments' descriptors, until all are sent; or one that has none
//   receiver   one byte, once it holds the blocks
//   sender     cancels the ticket, and hangs up
//
// The sender holds the blocks until the connection ends. If it dies, its locks live on in the
// descriptors that it has sent. So at no time is a block without a holder.

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/shareable/segment.hpp"

namespace devferry::detail {

struct Claim {
  std::uint64_t offer = 0;  ///< Random, so that only a token's bearer can name it.
  std::uint64_t ticket = 0;
};

/// A serialized `Shared`.
struct Token {
  std::string machine;
  std::uint64_t user = 0;
  std::uint64_t process = 0;  ///< Only for messages.
  std::uint64_t address = 0;
  Claim claim;

  /// A token of this process.
  static Token local(std::uint64_t address, Claim claim);

  /// Throws `FormatError` for bad bytes, and `DeviceError` for another machine's or user's token.
  static Token decode(std::string_view bytes);
  std::string encode() const;
};

struct Reply {
  /// The kernel passes at most 253 descriptors at once, and a segment can have two.
  static constexpr std::size_t kCapacity = 32;

  struct Entry {
    SegmentFacts facts;
    ByteRange block;  ///< One of the contents' blocks. The very first is the description.
  };

  std::uint64_t total = 0;  ///< The segments in all the replies. 0 if the offer is gone.
  std::uint64_t count = 0;
  std::int64_t description_bytes = 0;
  std::uint32_t description_crc = 0;
  std::array<Entry, kCapacity> entries = {};
};

/// These give sockets that never block, and an empty descriptor with `errno` set if they fail.
Descriptor listen_at(std::uint64_t address);
Descriptor connect_to(std::uint64_t address);

bool is_peer_same_user(const Descriptor& socket);

/// Returns whether the message was sent, and otherwise sets `errno`.
bool send_message(const Descriptor& socket, std::span<const std::byte> bytes,
                  std::span<const int> descriptors = {});

/// Returns the size of the message, 0 if the peer has gone, or -1 with `errno` set. Appends what
/// came with it to `descriptors`, or else drops that.
std::int64_t receive_message(const Descriptor& socket, std::span<std::byte> bytes,
                             std::vector<Descriptor>* descriptors = nullptr);

}  // namespace devferry::detail
