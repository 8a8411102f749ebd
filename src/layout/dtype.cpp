#include "devferry/dtype.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "devferry/error.hpp"
#include "support/text.hpp"

namespace devferry {
namespace {

struct Standard {
  std::string_view name;
  std::int64_t itemsize;
  std::int64_t word;
};

constexpr std::array kStandardTypes = std::to_array<Standard>({
    {"uint8", 1, 1},          {"uint16", 2, 2},
    {"uint32", 4, 4},         {"uint64", 8, 8},
    {"int8", 1, 1},           {"int16", 2, 2},
    {"int32", 4, 4},          {"int64", 8, 8},
    {"bool", 1, 1},           {"float16", 2, 2},
    {"float32", 4, 4},        {"float64", 8, 8},
    {"complex64", 8, 4},      {"complex128", 16, 8},
    {"bfloat16", 2, 2},       {"float8_e3m4", 1, 1},
    {"float8_e4m3", 1, 1},    {"float8_e4m3b11fnuz", 1, 1},
    {"float8_e4m3fn", 1, 1},  {"float8_e4m3fnuz", 1, 1},
    {"float8_e5m2", 1, 1},    {"float8_e5m2fnuz", 1, 1},
    {"float8_e8m0fnu", 1, 1},
});

DType require(std::string_view name) {
  std::optional<DType> found = DType::find(name);
  if (!found) detail::fail<TypeError>("DType: '", name, "' is not the name of a standard type");
  return *std::move(found);
}

bool same_bytes(const DType::Part& a, const DType::Part& b) {
  return a.offset == b.offset && a.size == b.size && a.word == b.word;
}

}  // namespace

DType::DType(std::string_view name) : DType(require(name)) {}

std::optional<DType> DType::find(std::string_view name) {
  static const auto& descriptions = *[] {
    auto* all = new std::vector<Description>;
    for (const Standard& type : kStandardTypes) {
      all->push_back({std::string(type.name), type.itemsize, {{0, type.itemsize, type.word}}});
    }
    return all;
  }();
  for (const Description& description : descriptions) {
    // The handle owns nothing, so that copying it costs no atomic operation.
    if (description.name == name) {
      return DType(std::shared_ptr<const Description>(std::shared_ptr<void>(), &description));
    }
  }
  return std::nullopt;
}

DType DType::custom(std::string name, std::int64_t itemsize, std::vector<Part> parts) {
  if (itemsize < 0) detail::fail<TypeError>("DType '", name, "': item size ", itemsize, " < 0");
  for (const Part& part : parts) {
    if (part.offset < 0 || part.size <= 0 || part.size > itemsize - part.offset || part.word <= 0 ||
        part.size % part.word != 0) {
      detail::fail<TypeError>("DType '", name, "': a part of ", part.size, " bytes at offset ",
                              part.offset, " is not whole words inside ", itemsize, " bytes");
    }
  }
  std::ranges::stable_sort(parts, {}, &Part::offset);

  Description description{std::move(name), itemsize, std::move(parts)};
  std::int64_t covered = 0;
  for (Part& part : description.parts) {
    part.swapped = part.swapped && part.word > 1;
    description.native = description.native && !part.swapped;
    description.padded = description.padded || part.offset > covered;
    covered = std::max(covered, part.offset + part.size);
  }
  description.padded = description.padded || covered < itemsize;
  return DType(std::make_shared<const Description>(std::move(description)));
}

DType DType::native() const {
  if (is_native()) return *this;
  std::vector<Part> straight = description_->parts;
  for (Part& part : straight) part.swapped = false;
  return custom(name(), itemsize(), std::move(straight));
}

bool DType::matches(const DType& other) const {
  return description_ == other.description_ ||
         (name() == other.name() && itemsize() == other.itemsize() &&
          std::ranges::equal(parts(), other.parts(), same_bytes));
}

bool operator==(const DType& a, const DType& b) {
  return a.description_ == b.description_ ||
         (a.matches(b) && std::ranges::equal(a.parts(), b.parts()));
}

}  // namespace devferry
