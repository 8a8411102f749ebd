#pragma once

#include <string>

namespace devferry::detail::cuda {

/// What one compile gives. Pickles store it, so its encoding must stay readable.
struct Binary {
  std::string cubin = {};  ///< For one architecture. Empty if the compiler is older than the GPU.
  std::string ptx = {};    ///< For that architecture and later ones, through the driver's compiler.

  std::string encode() const;

  /// Throws `CompileError` for bytes that `encode` did not give.
  static Binary decode(const std::string& bytes);
};

}  // namespace devferry::detail::cuda
