#include "serial/sharing/protocol.hpp"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <optional>
#include <utility>

#include "support/crc32c.hpp"
#include "support/fields.hpp"

namespace devferry::detail {
namespace {

/// Covers the token, the messages and the description.
constexpr std::uint64_t kVersion = 1;

constexpr int kSocketType = SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK;

struct Control {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(2 * Reply::kCapacity * sizeof(int))> bytes = {};
};

/// It also differs after a restart.
const std::string& this_machine() {
  static const std::string& id = *new std::string([] {
    std::optional<std::string> text = read_file("/proc/sys/kernel/random/boot_id");
    if (!text) fail_to_share("reading this machine's boot id from /proc");
    return *std::move(text);
  }());
  return id;
}

/// Calls `bind` or `connect` on a new socket.
Descriptor open_socket(std::uint64_t address, int (*attach)(int, const sockaddr*, socklen_t)) {
  const std::string name = concat("devferry-", address);
  sockaddr_un place{};
  place.sun_family = AF_UNIX;
  name.copy(&place.sun_path[1], name.size());  // The zero before it makes the address abstract.
  const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  Descriptor opened(socket(AF_UNIX, kSocketType, 0));
  if (opened && attach(opened.number(), reinterpret_cast<const sockaddr*>(&place), length) == 0) {
    return opened;
  }
  return Descriptor();
}

}  // namespace

Token Token::local(std::uint64_t address, Claim claim) {
  return {this_machine(), geteuid(), static_cast<std::uint64_t>(getpid()), address, claim};
}

std::string Token::encode() const {
  std::string fields;
  put_number(fields, kVersion);
  put_string(fields, machine);
  for (const std::uint64_t number : {user, process, address, claim.offer, claim.ticket}) {
    put_number(fields, number);
  }
  std::string bytes;
  put_number(bytes, crc32c(fields));
  return bytes + fields;
}

Token Token::decode(std::string_view bytes) {
  FieldReader fields(bytes, "a Shared");
  const std::uint64_t crc = fields.number();
  if (crc != crc32c(bytes.substr(sizeof crc))) {
    fail<FormatError>("a Shared is damaged: it does not match its checksum");
  }
  if (fields.number() != kVersion) {
    fail<FormatError>("a Shared comes from another version of devferry; use the same one in both ",
                      "processes, or send a copy with pack");
  }
  Token token{fields.string(),
              fields.number(),
              fields.number(),
              fields.number(),
              {fields.number(), fields.number()}};
  if (token.machine != this_machine()) {
    fail<DeviceError>("a Shared comes from another machine, or from before a restart; send data ",
                      "between machines with pack, and store it with save");
  }
  if (token.user != geteuid()) {
    fail<DeviceError>("a Shared belongs to another user (", token.user, ", and this process runs ",
                      "as ", geteuid(), "); send a copy with pack");
  }
  return token;
}

Descriptor listen_at(std::uint64_t address) {
  Descriptor bound = open_socket(address, bind);
  return bound && listen(bound.number(), SOMAXCONN) == 0 ? std::move(bound) : Descriptor();
}

Descriptor connect_to(std::uint64_t address) { return open_socket(address, connect); }

bool is_peer_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.number(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

bool send_message(const Descriptor& socket, std::span<const std::byte> bytes,
                  std::span<const int> descriptors) {
  iovec data{const_cast<std::byte*>(bytes.data()), bytes.size()};
  Control control;
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  if (!descriptors.empty()) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    std::memcpy(CMSG_DATA(header), descriptors.data(), descriptors.size_bytes());
  }
  return sendmsg(socket.number(), &message, MSG_NOSIGNAL) >= 0;
}

std::int64_t receive_message(const Descriptor& socket, std::span<std::byte> bytes,
                             std::vector<Descriptor>* descriptors) {
  iovec data{bytes.data(), bytes.size()};
  Control control;
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  if (descriptors != nullptr) {
    message.msg_control = control.bytes.data();
    message.msg_controllen = control.bytes.size();
  }
  const ssize_t size = recvmsg(socket.number(), &message, MSG_CMSG_CLOEXEC);
  if (size <= 0 || descriptors == nullptr) return size;
  for (cmsghdr* header = CMSG_FIRSTHDR(&message); header != nullptr;
       header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) continue;
    std::vector<int> numbers((header->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::memcpy(numbers.data(), CMSG_DATA(header), numbers.size() * sizeof(int));
    for (const int number : numbers) descriptors->emplace_back(number);
  }
  if ((message.msg_flags & MSG_CTRUNC) == 0) return size;
  errno = EMFILE;
  return -1;
}

}  // namespace devferry::detail
