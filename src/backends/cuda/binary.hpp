#pragma once

#include <string>

namespace devferry::detail::cuda {

/// The output of one compilation. Pickles store it, so existing encodings must stay readable.
struct Binary {
  /// Machine code for one architecture. Empty if the compiler is older than the GPU.
  std::string cubin = {};
  /// Code that the driver can compile for that architecture and later ones.
  std::string ptx = {};

  std::string encode() const;

  /// Throws `CompileError` if `bytes` did not come from `encode`.
  static Binary decode(const std::string& bytes);
};

}  // namespace devferry::detail::cuda
