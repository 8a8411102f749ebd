#pragma once

// JSON parsed into one flat list of nodes, which takes a fraction of the time and memory of a tree
// of maps. Accessors throw `FormatError` if the document does not have what the caller asks for.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "support/text.hpp"

namespace devferry::detail {

enum class JsonKind : std::uint8_t { Null, Bool, Integer, OtherNumber, String, Array, Object };

/// A container's children directly follow it in the list: an array's items, or an object's
/// alternating keys and values.
struct JsonNode {
  JsonKind kind = JsonKind::Null;
  std::uint32_t size = 0;  ///< A string's length, or a container's number of children.
  /// An integer's value, a string's offset, or a container's number of descendants.
  std::int64_t value = 0;
};

/// One value in a `JsonDocument`. The document must outlive it.
class Json {
 public:
  Json() = default;
  Json(const JsonNode* node, const char* strings) : node_(node), strings_(strings) {}

  JsonKind kind() const { return node_->kind; }
  bool boolean() const { return as(JsonKind::Bool).value != 0; }
  std::int64_t integer() const { return as(JsonKind::Integer).value; }
  std::string_view string() const { return {strings_ + as(JsonKind::String).value, node_->size}; }

  /// An integer from 0 up to `limit`, exclusive.
  std::size_t index(std::size_t limit) const;

  /// The number of items in an array.
  std::size_t size() const { return as(JsonKind::Array).size; }

  template <class Visit>
  void for_each_item(const Visit& visit) const {
    Json item = first_child();
    for (std::size_t left = size(); left > 0; --left, item = item.next()) visit(item);
  }

  /// The items of an array, which must have exactly `N` of them.
  template <std::size_t N>
  std::array<Json, N> items() const {
    if (size() != N) fail_size(N);
    std::array<Json, N> all;
    std::size_t count = 0;
    for_each_item([&](Json item) { all[count++] = item; });
    return all;
  }

  template <class Visit>
  void for_each_member(const Visit& visit) const {
    Json key = first_child();
    for (std::size_t left = as(JsonKind::Object).size / 2; left > 0; --left) {
      const Json value = key.next();
      visit(key.string(), value);
      key = value.next();
    }
  }

  /// Looks up an object's member. A key that occurs twice is an error.
  std::optional<Json> find(std::string_view key) const;
  Json at(std::string_view key) const;

 private:
  const JsonNode& as(JsonKind kind) const {
    if (node_->kind != kind) fail_kind(kind);
    return *node_;
  }
  Json first_child() const { return {node_ + 1, strings_}; }
  Json next() const {
    const bool nests = kind() == JsonKind::Array || kind() == JsonKind::Object;
    return {node_ + 1 + (nests ? node_->value : 0), strings_};
  }
  [[noreturn]] void fail_kind(JsonKind wanted) const;
  [[noreturn]] void fail_size(std::size_t wanted) const;

  const JsonNode* node_ = nullptr;
  const char* strings_ = nullptr;
};

class JsonDocument {
 public:
  /// `text` must be smaller than 4 GiB. Containers may be nested up to `max_depth` levels.
  JsonDocument(std::string_view text, std::size_t max_depth);

  Json root() const { return {nodes_.data(), strings_.data()}; }

 private:
  std::vector<JsonNode> nodes_;
  std::string strings_;
};

/// Appends `text` as a JSON string. Throws `std::invalid_argument` unless it is UTF-8.
void append_json_string(std::string& json, std::string_view text);

template <class... Pieces>
void put(std::string& json, const Pieces&... pieces) {
  (append(json, pieces), ...);
}

inline void put_dims(std::string& json, std::span<const std::int64_t> dims) {
  json += '[';
  for (std::size_t i = 0; i < dims.size(); ++i) put(json, i > 0 ? "," : "", dims[i]);
  json += ']';
}

/// Closes a list or object, dropping the comma after its last entry.
inline void close_with(std::string& json, char bracket) {
  if (json.back() == ',') json.pop_back();
  json += bracket;
}

/// Appends pairs of strings as an object.
void put_strings(std::string& json, const auto& pairs) {
  json += '{';
  for (const auto& [key, value] : pairs) {
    append_json_string(json, key);
    json += ':';
    append_json_string(json, value);
    json += ',';
  }
  close_with(json, '}');
}

}  // namespace devferry::detail
