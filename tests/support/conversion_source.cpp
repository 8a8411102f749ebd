// Gives the Python tests the source of each conversion, so that they can build many into one
// program. Through real copies, each would cost a build of its own.

#include <string>

#include "array/copy_kernel_conversion.hpp"
#include "layout/casting.hpp"

/// The types are given by name. The text is valid until the next call.
extern "C" [[gnu::visibility("default")]] const char* devferry_conversion_source(const char* dst,
                                                                                 bool dst_swapped,
                                                                                 const char* src,
                                                                                 bool src_swapped) {
  using namespace devferry;
  static std::string text;
  auto conversion = detail::find_conversion(DType(dst), DType(src), Casting::Unsafe);
  if (!conversion) return nullptr;
  conversion->dst.swapped = dst_swapped;
  conversion->src.swapped = src_swapped;
  text = detail::conversion_source(*conversion);
  return text.c_str();
}
