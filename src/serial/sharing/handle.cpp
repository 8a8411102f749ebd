#include "serial/sharing/handle.hpp"

#include <utility>

#include "devferry/error.hpp"
#include "devferry/sharing.hpp"
#include "serial/sharing/claiming.hpp"
#include "serial/sharing/gathering.hpp"
#include "serial/sharing/offers.hpp"
#include "serial/sharing/opening.hpp"
#include "support/random.hpp"
#include "support/text.hpp"

namespace devferry {
namespace detail {

std::shared_ptr<const SharedContents> Handle::contents() {
  std::unique_lock lock(mutex_);
  check_open();
  if (!unclaimed_) return contents_;
  const Token token = Token::decode(*unclaimed_);
  lock.unlock();
  std::shared_ptr<const SharedContents> claimed;
  try {
    claimed = claim(token);
  } catch (const Error&) {
    lock.lock();
    if (contents_) return contents_;  // Another thread has used the ticket.
    throw;
  }
  lock.lock();
  if (std::exchange(unclaimed_, std::nullopt)) contents_ = claimed;
  return claimed;
}

std::string Handle::serialize(bool with_ticket) {
  const std::scoped_lock lock(mutex_);
  check_open();
  if (unclaimed_) return *unclaimed_;
  if (!offer_) offer_ = random_number();
  return issue_token(*offer_, contents_, with_ticket).encode();
}

std::shared_ptr<Handle> Handle::clone() {
  const std::scoped_lock lock(mutex_);
  return unclaimed_ ? std::make_shared<Handle>(*unclaimed_) : std::make_shared<Handle>(contents_);
}

void Handle::close() {
  std::shared_ptr<const SharedContents> released;  // Destroyed after the lock is released.
  const std::scoped_lock lock(mutex_);
  released.swap(contents_);
  unclaimed_.reset();
  if (offer_) cancel_offer(*offer_);
}

std::string Handle::describe() {
  const std::scoped_lock lock(mutex_);
  if (!contents_) return unclaimed_ ? "out of reach" : "closed";
  std::int64_t nbytes = 0;
  for (const Hold& hold : contents_->blocks) nbytes += hold.block().size();
  const std::size_t count = contents_->views.size();
  return concat(count, count == 1 ? " array in " : " arrays in ", nbytes, " bytes");
}

void Handle::check_open() const {
  if (!contents_ && !unclaimed_) fail<DeviceError>("this Shared has been closed");
}

}  // namespace detail

std::string Shared::serialize() const { return handle_->serialize(true); }

Shared Shared::deserialize(std::string_view token) {
  Shared shared(std::make_shared<detail::Handle>(std::string(token)));
  try {
    shared.handle().contents();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it would break a pool of workers.
  }
  return shared;
}

std::vector<Array> Shared::open(Access access) const {
  const std::shared_ptr<const detail::SharedContents> contents = handle_->contents();
  const std::vector<Buffer> buffers = detail::open_buffers(*contents, access == Access::ReadOnly);
  std::vector<Array> arrays;
  arrays.reserve(contents->views.size());
  for (const detail::PackedView& view : contents->views) {
    arrays.emplace_back(buffers[view.storage], view.dtype, view.layout);
  }
  return arrays;
}

std::string Shared::metadata() const { return handle_->contents()->metadata; }

void Shared::close() const { handle_->close(); }

Shared share(std::span<const Array> arrays, std::string metadata) {
  return Shared(std::make_shared<detail::Handle>(
      std::make_shared<const detail::SharedContents>(detail::gather(arrays, std::move(metadata)))));
}

}  // namespace devferry
