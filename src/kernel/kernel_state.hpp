#pragma once

#include <deque>
#include <memory>
#include <string>
#include <string_view>

#include "devferry/kernel.hpp"
#include "kernel/matching.hpp"
#include "kernel/specialization.hpp"
#include "support/fork.hpp"

namespace devferry::detail {

/// What a `Kernel` handle points to. Specializations are only ever added, and never move.
class KernelState {
 public:
  /// A kernel with no specialization yet. `name` is for messages.
  KernelState(std::string name, Kernel::Options options);

  const std::string& name() const { return name_; }
  const Kernel::Options& options() const { return options_; }
  Kernel::CacheInfo cache_info();

  /// Does nothing if it has that very specialization already.
  void add(std::string source, const std::string& entry, std::string_view signature);

  /// The specialization that `arguments` fit exactly, or null. Throws `TypeError` if no signature
  /// could describe them.
  Specialization* exact_match(Arguments arguments);

  /// The one that they fit best. Throws `TypeError` if there is none.
  Specialization& best_match(Arguments arguments);

  /// Loaded on `device`, from the first of: a binary that it has, the disk cache, the source.
  std::shared_ptr<Function> function(Specialization& specialization, const Device& device);

  std::string serialize();
  /// The same without binaries, so that launches do not change it.
  std::string serialize_sources();
  static std::shared_ptr<KernelState> deserialize(std::string_view bytes);

 private:
  std::shared_ptr<Function> build(Specialization& specialization, const Device& device);
  void improve_binaries();
  std::string write_stored_form(bool with_binaries);
  void check_language(const Device& device) const;

  const std::string name_;
  const Kernel::Options options_;

  // Never held while a driver or compiler runs, since those may fork.
  Mutex mutex_;
  std::deque<Specialization> specializations_;
  Kernel::CacheInfo counts_;
};

}  // namespace devferry::detail
