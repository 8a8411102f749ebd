// The only file that includes nlohmann's header, which is slow to compile.

#include "serial/format/json.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <utility>

#include "devferry/error.hpp"
#include "serial/format/leaves.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

/// `position` counts from 1. Text with several lines may have been edited by hand, so its error
/// gives the line number too.
[[noreturn]] void fail_syntax(std::string_view text, std::size_t position) {
  const auto breaks = std::ranges::count(text.substr(0, position - 1), '\n');
  if (breaks > 0) fail<FormatError>("invalid JSON in line ", breaks + 1, ", at byte ", position);
  fail<FormatError>("invalid JSON at byte ", position);
}

/// Receives the parser's events.
class Recorder {
 public:
  Recorder(std::string_view text, std::vector<JsonNode>& nodes, std::string& strings,
           std::size_t max_depth)
      : text_(text), nodes_(nodes), strings_(strings), max_depth_(max_depth) {}

  bool null() { return add({JsonKind::Null}); }
  bool boolean(bool value) { return add({JsonKind::Bool, 0, value ? 1 : 0}); }
  bool number_integer(std::int64_t value) { return add({JsonKind::Integer, 0, value}); }
  bool number_unsigned(std::uint64_t value) {
    return std::in_range<std::int64_t>(value) ? number_integer(static_cast<std::int64_t>(value))
                                              : add({JsonKind::OtherNumber});
  }
  bool number_float(double /*value*/, const std::string& /*text*/) {
    return add({JsonKind::OtherNumber});
  }
  bool string(const std::string& text) {
    add({JsonKind::String, static_cast<std::uint32_t>(text.size()), std::ssize(strings_)});
    strings_ += text;
    return true;
  }
  bool key(const std::string& text) { return string(text); }
  static bool binary(const nlohmann::json::binary_t& /*bytes*/) { return false; }
  bool start_object(std::size_t /*size*/) { return start(JsonKind::Object); }
  bool start_array(std::size_t /*size*/) { return start(JsonKind::Array); }
  bool end_object() { return end(); }
  bool end_array() { return end(); }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) const {
    fail_syntax(text_, position);
  }

 private:
  bool add(JsonNode node) {
    if (!open_.empty()) ++nodes_[open_.back()].size;
    nodes_.push_back(node);
    return true;
  }

  bool start(JsonKind kind) {
    if (open_.size() == max_depth_) {
      fail<FormatError>("it is nested deeper than the limit of ", kMaxNesting);
    }
    add({kind});
    open_.push_back(nodes_.size() - 1);
    return true;
  }

  bool end() {
    nodes_[open_.back()].value = static_cast<std::int64_t>(nodes_.size() - open_.back() - 1);
    open_.pop_back();
    return true;
  }

  std::string_view text_;
  std::vector<JsonNode>& nodes_;
  std::string& strings_;
  std::size_t max_depth_;
  std::vector<std::size_t> open_;
};

std::string_view describe(JsonKind kind) {
  static constexpr std::array<std::string_view, 7> kNames{
      "null",     "a bool", "an integer", "a fraction or an oversized number",
      "a string", "a list", "an object"};
  return kNames.at(static_cast<std::size_t>(kind));
}

}  // namespace

JsonDocument::JsonDocument(std::string_view text, std::size_t max_depth) {
  // The parser would treat a NUL as the end of the input.
  if (const std::size_t nul = text.find('\0'); nul != std::string_view::npos) {
    fail_syntax(text, nul + 1);
  }
  nodes_.reserve(text.size() / 8);
  strings_.reserve(text.size());
  Recorder recorder(text, nodes_, strings_, max_depth);
  nlohmann::json::sax_parse(text.data(), text.data() + text.size(), &recorder);
}

std::size_t Json::index(std::size_t limit) const {
  if (integer() < 0 || std::cmp_greater_equal(integer(), limit)) {
    fail<FormatError>("index ", integer(), " is not below ", limit);
  }
  return static_cast<std::size_t>(integer());
}

std::optional<Json> Json::find(std::string_view key) const {
  std::optional<Json> found;
  for_each_member([&](std::string_view name, Json value) {
    if (name != key) return;
    if (found) fail<FormatError>("the field '", key, "' occurs twice");
    found = value;
  });
  return found;
}

Json Json::at(std::string_view key) const {
  const std::optional<Json> found = find(key);
  if (!found) fail<FormatError>("the field '", key, "' is missing");
  return *found;
}

void Json::fail_kind(JsonKind wanted) const {
  fail<FormatError>("there is ", describe(kind()), " where ", describe(wanted), " belongs");
}

void Json::fail_size(std::size_t wanted) const {
  fail<FormatError>("a list has ", size(), " items instead of ", wanted);
}

void append_json_string(std::string& json, std::string_view text) {
  const auto is_printable_ascii = [](unsigned char byte) { return byte >= 0x20 && byte < 0x7F; };
  if (!std::ranges::all_of(text, is_printable_ascii)) {
    try {
      json += nlohmann::json(text).dump();
    } catch (const nlohmann::json::type_error&) {
      fail<std::invalid_argument>("the string ", in_quotes(text), " is not UTF-8");
    }
    return;
  }
  json += '"';
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') json += '\\';
    json += letter;
  }
  json += '"';
}

}  // namespace devferry::detail
