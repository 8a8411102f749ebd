#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "devferry/kernel.hpp"
#include "kernel/signature.hpp"
#include "kernel/source_scan.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail {

/// Compiled code. `key` is a hash of all inputs to the compilation, from `BuildInput::key`.
struct Binary {
  std::string key;
  std::shared_ptr<const std::string> bytes;
  /// The device that this binary has been launched on, if its driver compiles more code at launch.
  /// Compiling there again would give a more complete binary.
  std::optional<Device> recompile_on = std::nullopt;
};

/// A kernel's source and entry point for one signature, with the binaries and loaded functions
/// built from them.
struct Specialization {
  const std::string source;
  const std::string name;
  const Signature signature;
  const bool has_dynamic_shared = declares_dynamic_shared(source, name);

  // Guarded by the kernel's lock.
  std::map<std::string, Binary> binaries = {};  ///< Keyed by `Context::binary_key`.
  std::vector<std::pair<Device, std::shared_ptr<Function>>> functions = {};
};

/// The input to `Context::compile`.
struct BuildInput {
  std::string source;
  std::vector<std::string> options;

  /// A hash of this input and `binary_key`. Binaries with equal keys are interchangeable.
  std::string key(const std::string& binary_key) const;
};

/// The source of `specialization`, with the prelude and helpers that it needs in `dialect`.
BuildInput build_input(const Specialization& specialization, const Kernel::Options& options,
                       const Dialect& dialect);

/// The record that `dv_in_bounds` fills in at a kernel's first bad index.
struct Fault {
  std::int64_t happened = 0;
  std::int64_t index = 0;
  std::int64_t extent = 0;
  std::int64_t axis = 0;
  std::int64_t line = 0;
};

}  // namespace devferry::detail
