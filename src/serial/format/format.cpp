#include "serial/format/format.hpp"

#include <algorithm>
#include <limits>
#include <vector>

#include "devferry/error.hpp"
#include "support/crc32c.hpp"

namespace devferry::detail {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";

const std::vector<TensorType>& tensor_types() {
  static const auto& types = *[] {
    auto* all = new std::vector<TensorType>;
    for (const auto& [code, name] : std::initializer_list<std::pair<const char*, const char*>>{
             {"F32", "float32"},
             {"F16", "float16"},
             {"BF16", "bfloat16"},
             {"F64", "float64"},
             {"I64", "int64"},
             {"I32", "int32"},
             {"I16", "int16"},
             {"I8", "int8"},
             {"U8", "uint8"},
             {"U16", "uint16"},
             {"U32", "uint32"},
             {"U64", "uint64"},
             {"BOOL", "bool"},
             {"C64", "complex64"},
             {"F8_E4M3", "float8_e4m3fn"},
             {"F8_E5M2", "float8_e5m2"},
             {"F8_E8M0", "float8_e8m0fnu"},
             {"F8_E4M3FNUZ", "float8_e4m3fnuz"},
             {"F8_E5M2FNUZ", "float8_e5m2fnuz"}}) {
      const DType dtype(name);
      all->push_back({code, 8 * dtype.itemsize(), dtype});
    }
    all->insert(all->end(), {{"F4", 4, {}}, {"F6_E2M3", 6, {}}, {"F6_E3M2", 6, {}}});
    return all;
  }();
  return types;
}

template <class Matches>
const TensorType* find_type(const Matches& matches) {
  const auto found = std::ranges::find_if(tensor_types(), matches);
  return found != tensor_types().end() ? &*found : nullptr;
}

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

const TensorType* find_tensor_type(std::string_view code) {
  return find_type([&](const TensorType& type) { return type.code == code; });
}

const TensorType* find_tensor_type(const DType& dtype) {
  return find_type([&](const TensorType& type) { return type.dtype == dtype; });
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
