#include "support/package_roots.hpp"

#include <utility>

#include "support/fork.hpp"

namespace devferry::detail {
namespace {

struct PackageRoots {
  Mutex mutex;
  std::vector<std::string> folders;
};

PackageRoots& roots_in_use() {
  static PackageRoots& instance = *new PackageRoots;
  return instance;
}

}  // namespace

std::vector<std::string> package_roots() {
  const std::scoped_lock lock(roots_in_use().mutex);
  return roots_in_use().folders;
}

void set_package_roots(std::vector<std::string> roots) {
  const std::scoped_lock lock(roots_in_use().mutex);
  roots_in_use().folders = std::move(roots);
}

}  // namespace devferry::detail
