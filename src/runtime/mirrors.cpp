#include "runtime/mirrors.hpp"

#include <iterator>
#include <map>

#include "support/fork.hpp"

namespace devferry::detail {
namespace {

struct Listing {
  std::int64_t nbytes = 0;
  Mirror mirror;
};

struct Listings {
  Mutex mutex;
  std::map<const std::byte*, Listing> by_start;
};

Listings& listings() {
  static Listings& instance = *new Listings;
  return instance;
}

}  // namespace

std::shared_ptr<const void> list_mirror(const std::byte* start, std::int64_t nbytes,
                                        Mirror mirror) {
  std::shared_ptr<const void> keeper(start, [](const std::byte* listed) {
    const std::scoped_lock lock(listings().mutex);
    listings().by_start.erase(listed);
    is_any_mirror_listed = !listings().by_start.empty();
  });
  const std::scoped_lock lock(listings().mutex);
  listings().by_start[start] = {nbytes, mirror};
  is_any_mirror_listed = true;
  return keeper;
}

Mirror find_mirror(const std::byte* address) {
  const std::scoped_lock lock(listings().mutex);
  const auto next = listings().by_start.upper_bound(address);
  if (next == listings().by_start.begin()) return {};
  const auto& [start, listing] = *std::prev(next);
  return address < start + listing.nbytes ? listing.mirror : Mirror{};
}

}  // namespace devferry::detail
