#include "support/python_literal.hpp"

#include <charconv>
#include <cstdint>

namespace devferry::detail {
namespace {

/// The characters that have short escapes, and the letter after the backslash for each.
constexpr std::string_view kEscaped = "\\'\"\n\r\t";
constexpr std::string_view kEscapeLetters = "\\'\"nrt";

void append_hex_escape(std::string& literal, std::uint32_t code) {
  const int digits = code < 0x100 ? 2 : 4;
  literal += digits == 2 ? "\\x" : "\\u";
  for (int i = digits - 1; i >= 0; --i) literal += "0123456789abcdef"[(code >> (4 * i)) & 0xF];
}

void append_utf8(std::string& text, std::uint32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  int following = 1;
  if (code >= 0x800) ++following;
  if (code >= 0x10000) ++following;
  text += static_cast<char>((0xFF80 >> following) | (code >> (6 * following)));
  while (following-- > 0) text += static_cast<char>(0x80 | ((code >> (6 * following)) & 0x3F));
}

/// Moves one escape, whose backslash is already gone, from `rest` to `value`.
bool take_escape(std::string_view& rest, std::string& value) {
  if (rest.empty()) return false;
  if (const std::size_t known = kEscapeLetters.find(rest[0]); known != std::string_view::npos) {
    value += kEscaped[known];
    rest.remove_prefix(1);
    return true;
  }
  const std::size_t width = std::string_view("xuU").find(rest[0]);
  if (width == std::string_view::npos) return false;
  const std::size_t length = 1 + (std::size_t{2} << width);
  if (rest.size() < length) return false;
  std::uint32_t code = 0;
  const char* end = rest.data() + length;
  if (std::from_chars(rest.data() + 1, end, code, 16).ptr != end || code > 0x10FFFF) return false;
  append_utf8(value, code);
  rest.remove_prefix(length);
  return true;
}

}  // namespace

std::string python_literal(std::string_view text) {
  const auto has = [&](char letter) { return text.find(letter) != std::string_view::npos; };
  const char quote = has('\'') && !has('"') ? '"' : '\'';
  const auto byte = [&](std::size_t i) -> std::uint32_t {
    return i < text.size() ? static_cast<unsigned char>(text[i]) : 0;
  };

  std::string literal(1, quote);
  for (std::size_t i = 0; i < text.size(); ++i) {
    const std::size_t known = kEscaped.find(text[i]);
    const bool is_other_quote = (text[i] == '\'' || text[i] == '"') && text[i] != quote;
    const std::uint32_t next = byte(i + 1);
    if (known != std::string_view::npos && !is_other_quote) {
      literal += {'\\', kEscapeLetters[known]};
    } else if (byte(i) < 0x20 || byte(i) == 0x7F) {
      append_hex_escape(literal, byte(i));
    } else if (byte(i) == 0xC2 && ((next >= 0x80 && next <= 0xA0) || next == 0xAD)) {
      append_hex_escape(literal, byte(++i));  // The unprintable part of Latin-1.
    } else if (byte(i) == 0xED && (next & 0xE0) == 0xA0 && (byte(i + 2) & 0xC0) == 0x80) {
      append_hex_escape(literal, 0xD000 | ((next & 0x3F) << 6) | (byte(i + 2) & 0x3F));
      i += 2;  // A surrogate.
    } else {
      literal += text[i];
    }
  }
  return literal + quote;
}

std::optional<std::string> take_python_literal(std::string_view& text) {
  if (!text.starts_with('\'') && !text.starts_with('"')) return std::nullopt;
  std::string_view rest = text.substr(1);
  std::string value;
  while (!rest.empty()) {
    const char letter = rest[0];
    rest.remove_prefix(1);
    if (letter == text[0]) {
      text = rest;
      return value;
    }
    if (letter != '\\') {
      value += letter;
    } else if (!take_escape(rest, value)) {
      break;
    }
  }
  return std::nullopt;
}

}  // namespace devferry::detail
