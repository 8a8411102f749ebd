#pragma once

// The double's format for cubins and PTX. Both are text that embeds a host shared object, so they
// can be loaded in any process on this kind of machine.

#include <cstddef>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace cuda_double {

struct Image {
  static constexpr std::string_view kMagic = "//cuda-double";
  static constexpr std::string_view kDigits = "0123456789abcdef";

  bool is_ptx = false;
  int architecture = 0;
  std::string shared_object = {};

  /// The result lists `kernels` in `.entry` lines as real PTX does, because callers search for
  /// those.
  std::string encode(const std::vector<std::string>& kernels) const {
    std::ostringstream header;
    header << kMagic << (is_ptx ? " ptx " : " cubin ") << architecture << ' '
           << std::hash<std::string>()(shared_object) << ' ';
    std::string text = header.str();
    for (const unsigned char byte : shared_object) {
      text += kDigits[byte / 16];
      text += kDigits[byte % 16];
    }
    for (const std::string& kernel : kernels) text += "\n.visible .entry " + kernel + "()";
    return text + "\n";
  }

  static std::optional<Image> decode(const char* text) {
    std::istringstream fields(text);
    std::string magic;
    std::string format;
    std::string digits;
    std::size_t checksum = 0;
    Image image;
    fields >> magic >> format >> image.architecture >> checksum >> digits;
    image.is_ptx = format == "ptx";
    for (std::size_t i = 0; i + 1 < digits.size(); i += 2) {
      image.shared_object +=
          static_cast<char>((kDigits.find(digits[i]) * 16) + kDigits.find(digits[i + 1]));
    }
    if (magic != kMagic || checksum != std::hash<std::string>()(image.shared_object)) return {};
    return image;
  }
};

}  // namespace cuda_double
