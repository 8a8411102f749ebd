#pragma once

#include <exception>
#include <memory>

#include "devferry/checkpoint.hpp"
#include "serial/background/jobs.hpp"
#include "serial/ranks/collective.hpp"

namespace devferry::detail {

/// All that a save needs, apart from its tree.
struct SaveRequest {
  std::shared_ptr<Store> store;
  std::filesystem::path path;
  SaveOptions options = {};
  Tree notes = {};  ///< The `Contents::notes` to record.
  CommitHooks hooks = {};
};

/// For a store that outlives the request.
inline std::shared_ptr<Store> borrowed(Store& store) { return {std::shared_ptr<void>(), &store}; }

/// A local path made absolute, so that a later `chdir` does not change its meaning.
std::filesystem::path anchored(const Store& store, const std::filesystem::path& path);

void save_now(const SaveRequest& request, const Tree& tree);
std::shared_ptr<SaveJob> save_in_background(SaveRequest request, const Tree& tree);

/// For a rank that cannot start its part in a collective save: makes the other ranks fail too.
void abandon_now(const Group& group, const std::exception_ptr& failure);
void abandon_in_background(const Group& group, const std::exception_ptr& failure);

}  // namespace devferry::detail
