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

/// The shared state behind a `Kernel` handle. Specializations are never removed or moved, so
/// references to them stay valid.
class KernelState {
 public:
  /// Creates a kernel with no specializations yet. `name` is used in error messages.
  KernelState(std::string name, Kernel::Options options);

  const std::string& name() const { return name_; }
  const Kernel::Options& options() const { return options_; }
  Kernel::CacheInfo cache_info();

  /// Adds a specialization, unless an identical one exists already.
  void add(std::string source, const std::string& entry, std::string_view signature);

  /// The specialization that `arguments` fit exactly, or null. Throws `TypeError` if no signature
  /// could describe them. `nesting` is as in `Signature`.
  Specialization* exact_match(Arguments arguments, std::string_view nesting);

  /// The specialization that `arguments` fit best. Throws `TypeError` if they fit none.
  Specialization& best_match(Arguments arguments, std::string_view nesting = {});

  /// Returns `specialization` loaded on `device`. It tries the binaries that the specialization
  /// already holds, then the disk cache, and then compiles the source.
  std::shared_ptr<Function> function(Specialization& specialization, const Device& device);

  std::string serialize();
  /// Like `serialize`, but omits the binaries, so that launching the kernel does not change the
  /// result.
  std::string serialize_sources();
  static std::shared_ptr<KernelState> deserialize(std::string_view bytes);

 private:
  std::shared_ptr<Function> build(Specialization& specialization, const Device& device);
  /// Compiles again each binary that has `recompile_on` set, to pick up the code that the driver
  /// has built during launches.
  void refresh_binaries();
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
