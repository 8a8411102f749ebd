#include "serial/ranks/replicas.hpp"

#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "serial/format/leaves.hpp"
#include "serial/io/writer.hpp"
#include "serial/ranks/merging.hpp"
#include "support/crc32c.hpp"

namespace devferry::detail {
namespace {

// For each name in order, a message has `kAbsent`, or else the digits of a checksum.
constexpr char kAbsent = '-';

/// Appends views of the bytes that hold the array's values. Equal values may differ in the others:
/// a record's padding, and the last 6 of the 16 bytes of x86's `long double`.
void append_significant(const Array& array, std::vector<Array>& views) {
  const DType& dtype = array.dtype();
  const bool has_short_words = long_double_precision(dtype) == 64 && dtype.is_native();
  if (!dtype.has_padding() && !has_short_words) {
    views.push_back(array);
    return;
  }
  for (const DType::Part& part : dtype.parts()) {
    Dims shape = array.shape();
    Dims strides = array.layout().strides();
    shape.push_back(part.size / part.word);
    strides.push_back(part.word);
    shape.push_back(has_short_words && part.word == 16 ? 10 : part.word);
    strides.push_back(1);
    views.emplace_back(array.buffer(), DType("uint8"),
                       Layout(shape, strides, 1, array.layout().offset() + part.offset));
  }
}

}  // namespace

std::string checksum_replicas(const Tree& tree, const std::set<std::string>& names) {
  std::vector<Array> views;
  std::unordered_map<std::string, std::pair<std::size_t, std::size_t>> first_and_count;
  for_each_leaf(tree, [&](const std::string& name, const Tree& leaf) {
    if (leaf.get_if<Array>() == nullptr || !names.contains(name)) return;
    const std::size_t first = views.size();
    if (leaf.get<Array>().layout().size() > 0) append_significant(leaf.get<Array>(), views);
    first_and_count.try_emplace(name, first, views.size() - first);
  });
  const std::vector<std::uint32_t> checksums = checksums_of(views);
  std::string message;
  for (const std::string& name : names) {
    const auto found = first_and_count.find(name);
    if (found == first_and_count.end()) {
      message += kAbsent;
      continue;
    }
    const auto own = std::span(checksums).subspan(found->second.first, found->second.second);
    message.resize(message.size() + kChecksumDigits);
    write_checksum(crc32c(std::as_bytes(own)), &message[message.size() - kChecksumDigits]);
  }
  return message;
}

void compare_replicas(std::span<const std::string> messages, const std::set<std::string>& names) {
  std::vector<std::string_view> rests(messages.begin(), messages.end());
  for (const std::string& name : names) {
    std::optional<std::pair<std::size_t, std::string_view>> first;
    for (std::size_t rank = 0; rank < rests.size(); ++rank) {
      const bool has_it = !rests[rank].starts_with(kAbsent);
      const std::string_view digits = rests[rank].substr(0, has_it ? kChecksumDigits : 1);
      rests[rank].remove_prefix(digits.size());
      if (!has_it) continue;
      if (!first) first.emplace(rank, digits);
      if (digits != first->second) refuse_differing(name, first->first, rank);
    }
  }
}

}  // namespace devferry::detail
