#include "serial/sharing/offers.hpp"

#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <exception>
#include <list>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "support/fork.hpp"
#include "support/random.hpp"
#include "threads/signals_blocked.hpp"

namespace devferry::detail {
namespace {

/// The pause after the thread has lacked a descriptor or memory.
constexpr std::chrono::milliseconds kRetryAfter{10};

/// Further receivers wait their turn, so that a crowd cannot use up the descriptors.
constexpr std::size_t kMostConnections = 32;

/// A hold in each segment of `contents`, the description's first.
std::vector<const Hold*> one_per_segment(const SharedContents& contents) {
  std::vector<const Hold*> holds = {&contents.description.value()};
  std::set<const Segment*> seen = {&holds.front()->segment()};
  for (const Hold& hold : contents.blocks) {
    if (seen.insert(&hold.segment()).second) holds.push_back(&hold);
  }
  return holds;
}

class Offers {
 public:
  static Offers& instance() {
    static Offers& only = *new Offers;
    return only;
  }

  Token issue(std::uint64_t name, const std::shared_ptr<const SharedContents>& contents,
              bool with_ticket) {
    const std::scoped_lock lock(mutex_);
    if (!listener_) start();
    Token token = Token::local(address_, {name, with_ticket ? ++last_ticket_ : 0});
    if (offers_.size() >= next_sweep_) {
      std::erase_if(offers_, [](const auto& each) { return each.second.contents.expired(); });
      next_sweep_ = (2 * offers_.size()) + 16;
    }
    Offer& offer = offers_.try_emplace(name, Offer{contents}).first->second;
    if (with_ticket) offer.tickets.emplace(last_ticket_, contents);
    return token;
  }

  void cancel(std::uint64_t name) {
    decltype(offers_)::node_type ended;  // Destroyed after the lock is released.
    const std::scoped_lock lock(mutex_);
    ended = offers_.extract(name);
  }

  std::size_t count_tickets() {
    const std::scoped_lock lock(mutex_);
    std::size_t count = 0;
    for (const auto& [name, offer] : offers_) count += offer.tickets.size();
    return count;
  }

  std::optional<std::shared_ptr<const SharedContents>> claim(const Token& token) {
    const std::scoped_lock lock(mutex_);
    if (!listener_ || token.address != address_) return std::nullopt;
    std::shared_ptr<const SharedContents> contents = find(token.claim);
    cancel_ticket(token.claim);
    return contents;
  }

 private:
  struct Offer {
    std::weak_ptr<const SharedContents> contents;
    std::map<std::uint64_t, std::shared_ptr<const SharedContents>> tickets = {};
  };

  struct Connection {
    Descriptor socket;
    Claim claim = {};
    std::shared_ptr<const SharedContents> contents = nullptr;  ///< Set once it has claimed them.
    std::vector<const Hold*> segments = {};
    std::size_t sent = 0;

    bool has_more_to_send() const { return sent < segments.size(); }
  };

  Offers() {
    // If the child kept the sockets, receivers would wait for an answer after the parent's death.
    // Dropping a hold is safe only once the child has locks of its own.
    add_fork_hooks({.last_in_child = [] {
      Offers& self = instance();
      self.listener_ = Descriptor();
      self.connections_.clear();
      self.offers_.clear();
    }});
  }

  void start() {
    address_ = random_number();
    Descriptor listener = listen_at(address_);
    if (!listener) fail_to_share("listening for the receivers of a Shared");
    const SignalsBlocked blocked;
    std::thread([this] {
      for (;;) {
        if (!try_serving()) std::this_thread::sleep_for(kRetryAfter);
      }
    }).detach();
    listener_ = std::move(listener);
  }

  std::shared_ptr<const SharedContents> find(const Claim& claim) const {
    const auto found = offers_.find(claim.offer);
    return found != offers_.end() ? found->second.contents.lock() : nullptr;
  }

  void cancel_ticket(const Claim& claim) {
    const auto found = offers_.find(claim.offer);
    if (found != offers_.end()) found->second.tickets.erase(claim.ticket);
  }

  /// Waits for any socket, and then takes every connection as far as it goes without waiting.
  bool try_serving() try {
    std::vector<pollfd> watched;
    std::unique_lock lock(mutex_);
    if (connections_.size() < kMostConnections) watched.push_back({listener_.number(), POLLIN, 0});
    for (const Connection& each : connections_) {
      const short events = each.has_more_to_send() ? POLLOUT : POLLIN;
      watched.push_back({each.socket.number(), events, 0});
    }
    lock.unlock();
    poll(watched.data(), watched.size(), -1);
    lock.lock();
    is_starved_ = false;
    if (connections_.size() < kMostConnections) accept_one();
    connections_.remove_if([this](Connection& each) { return !advance(each); });
    return !is_starved_;
  } catch (const std::exception&) {
    return false;
  }

  void accept_one() {
    Descriptor socket(accept4(listener_.number(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket) {
      is_starved_ = errno != EAGAIN;
    } else if (is_peer_same_user(socket)) {
      connections_.push_back({std::move(socket)});
    }
  }

  /// Returns whether the connection goes on.
  bool advance(Connection& connection) {
    if (!connection.contents) {
      const std::span claim = std::as_writable_bytes(std::span(&connection.claim, 1));
      const std::int64_t size = receive_message(connection.socket, claim);
      if (std::cmp_not_equal(size, claim.size())) return size < 0 && errno == EAGAIN;
      connection.contents = find(connection.claim);
      if (!connection.contents) {
        const Reply gone;
        send_message(connection.socket, std::as_bytes(std::span(&gone, 1)));
        return false;
      }
      connection.segments = one_per_segment(*connection.contents);
    }
    while (connection.has_more_to_send()) {
      if (send_next_reply(connection)) continue;
      // The kernel limits the descriptors that all of a user's processes have on their way.
      is_starved_ = is_starved_ || errno == ETOOMANYREFS;
      return errno == EAGAIN || errno == ETOOMANYREFS;
    }
    std::array<std::byte, 1> done{};
    const std::int64_t size = receive_message(connection.socket, done);
    if (size < 0 && errno == EAGAIN) return true;
    if (size > 0) cancel_ticket(connection.claim);
    return false;
  }

  static bool send_next_reply(Connection& connection) {
    const std::span left = std::span(connection.segments).subspan(connection.sent);
    Reply reply{.total = connection.segments.size(),
                .count = std::min(left.size(), Reply::kCapacity),
                .description_bytes = connection.contents->description_bytes,
                .description_crc = connection.contents->description_crc};
    std::vector<int> descriptors;
    for (std::size_t i = 0; i < reply.count; ++i) {
      const Segment& segment = left[i]->segment();
      reply.entries.at(i) = {segment.facts(), left[i]->block()};
      descriptors.push_back(segment.file().descriptor());
      if (segment.facts().is_on_device) descriptors.push_back(segment.device_descriptor());
    }
    const bool is_sent =
        send_message(connection.socket, std::as_bytes(std::span(&reply, 1)), descriptors);
    if (is_sent) connection.sent += reply.count;
    return is_sent;
  }

  Mutex mutex_;
  std::map<std::uint64_t, Offer> offers_;
  std::size_t next_sweep_ = 0;
  std::uint64_t last_ticket_ = 0;
  std::uint64_t address_ = 0;
  Descriptor listener_;
  std::list<Connection> connections_;
  bool is_starved_ = false;
};

}  // namespace

Token issue_token(std::uint64_t name, const std::shared_ptr<const SharedContents>& contents,
                  bool with_ticket) {
  return Offers::instance().issue(name, contents, with_ticket);
}

void cancel_offer(std::uint64_t name) { Offers::instance().cancel(name); }

std::size_t count_tickets() { return Offers::instance().count_tickets(); }

std::optional<std::shared_ptr<const SharedContents>> claim_locally(const Token& token) {
  return Offers::instance().claim(token);
}

}  // namespace devferry::detail
