#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "devferry/kernel.hpp"
#include "kernel/signature.hpp"
#include "runtime/backend.hpp"

namespace devferry::detail {

/// Compiled code. `key` is the digest of everything that went into it.
struct Binary {
  std::string key;
  std::shared_ptr<const std::string> bytes;
  /// Where it has been launched, if compiling there again would now give a more complete binary.
  std::optional<Device> improvable_on = std::nullopt;
};

/// One entry point, with what has been built from it.
struct Specialization {
  const std::string source;
  const std::string name;
  const Signature signature;

  // Guarded by the kernel's lock.
  std::map<std::string, Binary> binaries = {};  ///< By `Context::binary_key`.
  std::vector<std::pair<Device, std::shared_ptr<Function>>> functions = {};
};

/// What a context's compiler is given.
struct BuildInput {
  std::string source;
  std::vector<std::string> options;

  /// Equal keys mean interchangeable binaries.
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
