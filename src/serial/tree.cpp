#include "devferry/tree.hpp"

#include <array>
#include <charconv>
#include <cstring>
#include <stdexcept>

#include "devferry/error.hpp"
#include "serial/format/leaves.hpp"
#include "support/text.hpp"

namespace devferry {

using detail::fail;

Kernel Tree::Code::kernel() const {
  // The Python package stores its own prefix and header before the output of `Kernel::serialize`.
  constexpr std::string_view kPythonMagic{"DVPYKERN\1\0\0\0", 12};
  constexpr std::size_t kPythonPrefix = 24;
  std::string_view rest = bytes;
  if (rest.starts_with(kPythonMagic) && rest.size() >= kPythonPrefix) {
    std::uint64_t header = 0;
    std::memcpy(&header, rest.data() + kPythonMagic.size(), sizeof header);
    rest.remove_prefix(kPythonPrefix);
    if (header >= rest.size()) fail<FormatError>("this stored code has no kernel that C++ can run");
    rest.remove_prefix(header);
  }
  return Kernel::deserialize(rest);
}

const Tree& Tree::at(std::string_view key) const {
  for (const auto& [known, value] : get<Dict>()) {
    const auto* text = known.get_if<std::string>();
    if (text != nullptr && *text == key) return value;
  }
  fail<std::out_of_range>("the dict has no key ", detail::in_quotes(key));
}

const Tree& Tree::at(std::int64_t key) const {
  if (const List* items = detail::items_of(*this)) {
    if (key >= 0 && key < std::ssize(*items)) return (*items)[key];
    fail<std::out_of_range>("there is no item ", key, " among ", items->size());
  }
  for (const auto& [known, value] : get<Dict>()) {
    const auto* number = known.get_if<std::int64_t>();
    if (number != nullptr && *number == key) return value;
  }
  fail<std::out_of_range>("the dict has no key ", key);
}

Tree::Value Tree::from_unsigned(std::uint64_t value) {
  if (std::in_range<std::int64_t>(value)) return static_cast<std::int64_t>(value);
  std::array<char, 16> digits{};
  std::to_chars(digits.begin(), digits.end(), value, 16);
  return BigInteger{"0x" + std::string(digits.begin(), digits.end())};
}

void Tree::fail_type() const {
  static constexpr std::array<std::string_view, std::variant_size_v<Value>> kNames{
      "null",     "a bool",        "an integer", "a double", "a complex number",
      "a string", "a big integer", "a scalar",   "an array", "code",
      "a list",   "a tuple",       "a dict",     "shards"};
  fail<TypeError>("this tree holds ", kNames.at(value_.index()), ", not the type asked for");
}

}  // namespace devferry
