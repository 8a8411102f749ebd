#include "serial/format/format.hpp"

#include <algorithm>
#include <limits>

#include "devferry/error.hpp"
#include "support/crc32c.hpp"

namespace devferry::detail {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";

}  // namespace

void write_checksum(std::uint32_t checksum, char* digits) {
  for (std::size_t i = kChecksumDigits; i-- > 0; checksum >>= 4) {
    digits[i] = kHexDigits[checksum & 0xF];
  }
}

std::uint32_t header_checksum(std::string_view head) {
  return crc32c(head.substr(kChecksumAt + kChecksumDigits), crc32c(head.substr(0, kChecksumAt)));
}

std::string to_hex(std::string_view bytes) {
  std::string digits;
  for (const unsigned char byte : bytes) digits += {kHexDigits[byte >> 4], kHexDigits[byte & 0xF]};
  return digits;
}

std::string from_hex(std::string_view digits) {
  if (digits.size() % 2 != 0 || digits.find_first_not_of(kHexDigits) != std::string_view::npos) {
    fail<FormatError>("a value is not in hexadecimal");
  }
  std::string bytes;
  for (std::size_t i = 0; i < digits.size(); i += 2) {
    bytes += static_cast<char>((kHexDigits.find(digits[i]) << 4) | kHexDigits.find(digits[i + 1]));
  }
  return bytes;
}

bool is_big_integer(std::string_view hex) {
  constexpr std::string_view kLimit = "8000000000000000";
  const bool negative = hex.starts_with('-');
  if (negative) hex.remove_prefix(1);
  if (!hex.starts_with("0x") || hex.starts_with("0x0")) return false;
  hex.remove_prefix(2);
  if (hex.find_first_not_of(kHexDigits) != std::string_view::npos) return false;
  if (hex.size() != kLimit.size()) return hex.size() > kLimit.size();
  return negative ? hex > kLimit : hex >= kLimit;
}

const StandardType* find_tensor_type(std::string_view code) {
  const auto* found = std::ranges::find(kStandardTypes, code, &StandardType::safetensors_code);
  return found != kStandardTypes.end() && !code.empty() ? found : nullptr;
}

const StandardType* find_tensor_type(const DType& dtype) {
  const StandardType* type = standard_type(dtype);
  return type != nullptr && dtype.is_native() && !type->safetensors_code.empty() ? type : nullptr;
}

std::optional<int> long_double_precision(const DType& dtype) {
  const std::string& name = dtype.name();
  const bool is_named =
      name.find("float128") != std::string::npos || name.find("complex256") != std::string::npos;
  const auto is_wide = [](const DType::Part& part) { return part.word == 16; };
  if (!is_named || std::ranges::none_of(dtype.parts(), is_wide)) return std::nullopt;
  return std::numeric_limits<long double>::digits;
}

}  // namespace devferry::detail
