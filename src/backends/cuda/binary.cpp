#include "backends/cuda/binary.hpp"

#include <sstream>

#include "devferry/error.hpp"
#include "support/text.hpp"

namespace devferry::detail::cuda {
namespace {

// An encoded binary is one line with this word and the sizes of the cubin and the PTX, followed by
// the cubin and then the PTX.
constexpr std::string_view kMagic = "devferry-cuda-1";

}  // namespace

std::string Binary::encode() const {
  return concat(kMagic, ' ', cubin.size(), ' ', ptx.size(), '\n', cubin, ptx);
}

Binary Binary::decode(const std::string& bytes) {
  const std::size_t body = bytes.find('\n') + 1;
  std::istringstream header(bytes.substr(0, body));
  std::string magic;
  std::size_t cubin_size = 0;
  std::size_t ptx_size = 0;
  header >> magic >> cubin_size >> ptx_size;
  const std::size_t rest = bytes.size() - body;
  // The driver takes images without a length, so it would read past a truncated one.
  if (!header || magic != kMagic || cubin_size > rest || ptx_size != rest - cubin_size) {
    fail<CompileError>("these ", bytes.size(), " bytes are not a CUDA binary, or are truncated");
  }
  return {bytes.substr(body, cubin_size), bytes.substr(body + cubin_size)};
}

}  // namespace devferry::detail::cuda
