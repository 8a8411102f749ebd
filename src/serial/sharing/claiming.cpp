#include "serial/sharing/claiming.hpp"

#include <poll.h>

#include <cerrno>
#include <chrono>
#include <thread>
#include <utility>

#include "devferry/error.hpp"
#include "runtime/interruption.hpp"
#include "serial/sharing/offers.hpp"
#include "support/fork.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

using Clock = std::chrono::steady_clock;

/// A sender's death is noticed at once. This is for one that has been stopped.
constexpr std::chrono::seconds kPatience{15};

[[noreturn]] void fail_as_stale(const Token& token) {
  fail<DeviceError>("the memory of a Shared is gone: process ", token.process, " has closed the ",
                    "handle, or has dropped it and this pickle of it was loaded before; keep the ",
                    "handle, or pickle it once for each receiver");
}

/// One connection to a sender.
class Call {
 public:
  explicit Call(const Token& token) : token_(token) {
    while (!(socket_ = connect_to(token.address))) {
      if (errno != EAGAIN) fail_in("connecting to the sender of a Shared");
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      check_interruption();
      check_patience();
    }
    // Any user can listen at the address once the sender has gone.
    if (!is_peer_same_user(socket_)) fail_as_ended();
  }

  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // Closing would not do, because another thread may have forked meanwhile.
  ~Call() { shutdown(socket_.number(), SHUT_RDWR); }

  SharedContents fetch() {
    if (!send_message(socket_, std::as_bytes(std::span(&token_.claim, 1)))) {
      fail_in("asking for a Shared");
    }
    while (!wait()) check_interruption();

    // A child that inherited the sender's descriptors would keep its locks for good.
    Mutex no_fork;
    const std::scoped_lock lock(no_fork);
    Reply reply;
    std::vector<Hold> segments;
    std::vector<MemoryFile> senders;  // They have the sender's locks, even if it dies now.
    do {
      while (!try_receiving(reply, segments, senders)) wait();
      if (reply.total == 0) fail_as_stale(token_);
    } while (segments.size() < reply.total);
    return read_description(segments, reply.description_bytes, reply.description_crc);
  }

  /// Tells the sender to cancel the ticket. Waiting for it makes the order of events plain to the
  /// user, but nothing depends on that.
  void acknowledge() {
    constexpr int kMilliseconds = 1000;
    pollfd watched{socket_.number(), POLLIN, 0};
    if (send_message(socket_, std::array<std::byte, 1>{})) poll(&watched, 1, kMilliseconds);
  }

 private:
  bool try_receiving(Reply& reply, std::vector<Hold>& segments, std::vector<MemoryFile>& senders) {
    std::vector<Descriptor> descriptors;
    const std::int64_t size =
        receive_message(socket_, std::as_writable_bytes(std::span(&reply, 1)), &descriptors);
    if (size < 0 && errno == EAGAIN) return false;
    if (size < 0) fail_in("receiving a Shared");
    if (std::cmp_not_equal(size, sizeof reply)) fail_as_ended();
    std::size_t next = 0;
    for (std::size_t i = 0; i < reply.count; ++i) {
      const auto& [facts, block] = reply.entries.at(i);
      const MemoryFile& file = senders.emplace_back(std::move(descriptors.at(next++)));
      Descriptor on_device = facts.is_on_device ? std::move(descriptors.at(next++)) : Descriptor();
      segments.push_back(Segment::receive(facts, file, std::move(on_device), block));
    }
    return true;
  }

  /// Returns whether there is something to read, after a short while at most.
  bool wait() {
    pollfd watched{socket_.number(), POLLIN, 0};
    if (poll(&watched, 1, kCheckEvery.count()) > 0) return true;
    check_patience();
    return false;
  }

  void check_patience() const {
    if (Clock::now() - start_ < kPatience) return;
    fail<DeviceError>("process ", token_.process, ", which sent a Shared, has not answered for ",
                      kPatience.count(), " seconds; it may be stopped, or out of descriptors");
  }

  [[noreturn]] void fail_in(const char* action) const {
    if (errno == ECONNREFUSED || errno == ECONNRESET || errno == EPIPE) fail_as_ended();
    fail_to_share(action);
  }

  [[noreturn]] void fail_as_ended() const {
    fail<DeviceError>("the memory of a Shared is gone: process ", token_.process, ", which sent ",
                      "it, ended before it was loaded here, or is in another network namespace");
  }

  const Token& token_;
  const Clock::time_point start_ = Clock::now();
  Descriptor socket_;
};

}  // namespace

std::shared_ptr<const SharedContents> claim(const Token& token) {
  if (std::optional<std::shared_ptr<const SharedContents>> own = claim_locally(token)) {
    if (!*own) fail_as_stale(token);
    return *std::move(own);
  }
  Call call(token);
  auto contents = std::make_shared<const SharedContents>(call.fetch());
  call.acknowledge();
  return contents;
}

}  // namespace devferry::detail
