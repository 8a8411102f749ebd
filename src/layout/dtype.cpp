#include "devferry/dtype.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "devferry/error.hpp"
#include "layout/dtype_text.hpp"
#include "layout/standard_types.hpp"
#include "support/text.hpp"

namespace devferry {
namespace {

using detail::fail;
using detail::kStandardTypes;

DType require(std::string_view name) {
  std::optional<DType> found = DType::find(name);
  if (!found) fail<TypeError>("DType: '", name, "' is not the name of a standard type");
  return *std::move(found);
}

bool same_bytes(const DType::Part& a, const DType::Part& b) {
  return a.offset == b.offset && a.size == b.size && a.word == b.word;
}

/// Checkpoints store the parts, so the rule is permanent: a block of simple elements is one part,
/// and a block of records or subarrays repeats their parts.
void append_parts(std::vector<DType::Part>& parts, const DType& dtype, std::int64_t offset) {
  if (dtype.itemsize() == 0) return;
  const std::size_t first = parts.size();
  if (dtype.kind() == DType::Kind::Record) {
    for (const DType::Field& field : dtype.fields()) {
      append_parts(parts, field.dtype, offset + field.offset);
    }
  } else if (dtype.kind() == DType::Kind::Subarray) {
    const DType base = dtype.base();
    append_parts(parts, base, offset);
    const std::size_t count = parts.size() - first;
    if (count == 1 && !detail::is_composite(base) && !base.has_padding()) {
      parts.back().size = dtype.itemsize();
    } else if (count > 0) {
      for (std::int64_t shift = base.itemsize(); shift < dtype.itemsize();
           shift += base.itemsize()) {
        for (std::size_t i = first; i < first + count; ++i) {
          parts.emplace_back(parts[i]).offset += shift;
        }
      }
    }
  } else {
    for (const DType::Part& part : dtype.parts()) parts.emplace_back(part).offset += offset;
  }
}

bool has_titles(const DType& dtype) {
  if (dtype.kind() == DType::Kind::Subarray) return has_titles(dtype.base());
  return std::ranges::any_of(dtype.fields(), [](const DType::Field& field) {
    return field.title || has_titles(field.dtype);
  });
}

void check_fields(std::span<const DType::Field> fields, std::int64_t itemsize) {
  if (itemsize < 0) fail<TypeError>("DType: a record's item size ", itemsize, " < 0");
  std::vector<std::string_view> keys;
  for (const DType::Field& field : fields) {
    if (field.offset < 0 || field.offset > itemsize ||
        field.dtype.itemsize() > itemsize - field.offset) {
      fail<TypeError>("DType: the field '", field.name, "', of ", field.dtype.itemsize(),
                      " bytes at offset ", field.offset, ", is not inside ", itemsize, " bytes");
    }
    keys.emplace_back(field.name);
    if (field.title) keys.emplace_back(*field.title);
  }
  std::ranges::sort(keys);
  if (const auto repeat = std::ranges::adjacent_find(keys); repeat != keys.end()) {
    fail<TypeError>("DType: a record uses the name '", *repeat, "' twice");
  }
}

}  // namespace

DType::Summary::Summary(std::string name, std::string plain_name, std::int64_t itemsize,
                        std::vector<Part> parts)
    : name(std::move(name)), plain_name(std::move(plain_name)), parts(std::move(parts)) {
  if (itemsize < 0) fail<TypeError>("DType '", this->name, "': item size ", itemsize, " < 0");
  for (const Part& part : this->parts) {
    if (part.offset < 0 || part.size <= 0 || part.size > itemsize - part.offset || part.word <= 0 ||
        part.size % part.word != 0) {
      fail<TypeError>("DType '", this->name, "': a part of ", part.size, " bytes at offset ",
                      part.offset, " is not whole words inside ", itemsize, " bytes");
    }
  }
  if (!std::ranges::is_sorted(this->parts, {}, &Part::offset)) {
    std::ranges::stable_sort(this->parts, {}, &Part::offset);
  }

  std::int64_t covered = 0;
  for (Part& part : this->parts) {
    part.swapped = part.swapped && part.word > 1;
    padded = padded || part.offset > covered;
    covered = std::max(covered, part.offset + part.size);
  }
  padded = padded || covered < itemsize;
}

DType::Description::Description(Kind kind, std::int64_t itemsize)
    : kind(kind), itemsize(itemsize) {}

DType::Description::~Description() { delete summary.load(); }

const DType::Summary& DType::summarize() const {
  std::string plain_name = detail::composite_name(*this, false);
  std::string name = has_titles(*this) ? detail::composite_name(*this, true) : plain_name;
  std::vector<Part> parts;
  append_parts(parts, *this, 0);
  auto made = std::make_unique<const Summary>(std::move(name), std::move(plain_name), itemsize(),
                                              std::move(parts));
  // Threads may race to get here, and the first one's result is kept.
  const Summary* earlier = nullptr;
  return description_->summary.compare_exchange_strong(earlier, made.get()) ? *made.release()
                                                                            : *earlier;
}

DType::DType(std::string_view name) : DType(require(name)) {}

std::optional<DType> DType::find(std::string_view name) {
  static const auto descriptions = [] {
    std::array<const Description*, kStandardTypes.size()> all{};
    for (std::size_t i = 0; i < all.size(); ++i) {
      const detail::StandardType& type = kStandardTypes[i];
      if (type.bits % 8 != 0) continue;
      const std::int64_t size = type.bits / 8;
      const Part whole{0, size, type.kind == Kind::Complex ? size / 2 : size};
      auto* description = new Description(type.kind, size);
      description->standard = &type;
      description->summary =
          new Summary(std::string(type.name), std::string(type.name), size, {whole});
      all[i] = description;
    }
    return all;
  }();
  for (std::size_t i = 0; i < descriptions.size(); ++i) {
    // The handle owns nothing, so that copying it costs no atomic operation.
    if (kStandardTypes[i].name == name && descriptions[i] != nullptr) {
      return DType(std::shared_ptr<const Description>(std::shared_ptr<void>(), descriptions[i]));
    }
  }
  return std::nullopt;
}

DType DType::record(std::vector<Field> fields, std::int64_t itemsize) {
  check_fields(fields, itemsize);
  auto description = std::make_shared<Description>(Kind::Record, itemsize);
  description->native =
      std::ranges::all_of(fields, [](const Field& field) { return field.dtype.is_native(); });
  description->fields = std::move(fields);
  return DType(std::move(description));
}

DType DType::subarray(const DType& base, std::vector<std::int64_t> shape) {
  if (shape.empty()) return base;
  std::int64_t itemsize = base.itemsize();
  for (const std::int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(itemsize, extent, &itemsize)) {
      fail<TypeError>("DType: a subarray with elements of ", base.itemsize(),
                      " bytes cannot have shape ", shape);
    }
  }
  auto description = std::make_shared<Description>(Kind::Subarray, itemsize);
  description->native = base.is_native() || itemsize == 0;
  description->base = base.description_;
  description->shape = std::move(shape);
  return DType(std::move(description));
}

DType DType::custom(std::string name, std::int64_t itemsize, std::vector<Part> parts) {
  std::string plain_name = name;
  auto summary =
      std::make_unique<Summary>(std::move(name), std::move(plain_name), itemsize, std::move(parts));
  auto description = std::make_shared<Description>(Kind::Opaque, itemsize);
  description->native = std::ranges::none_of(summary->parts, &Part::swapped);
  if (const std::optional<DType> standard = find(summary->name)) {
    if (itemsize == standard->itemsize() &&
        std::ranges::equal(summary->parts, standard->parts(), same_bytes)) {
      if (description->native) return *standard;
      description->kind = standard->kind();
      description->standard = standard->description_->standard;
    }
  } else if (const std::optional<DType> composite =
                 detail::parse_composite(summary->name, itemsize, summary->parts)) {
    // The name stays as given, even if it escapes a character that `record` would not.
    summary->plain_name = composite->summary().plain_name;
    description->kind = composite->kind();
    description->fields = composite->description_->fields;
    description->base = composite->description_->base;
    description->shape = composite->description_->shape;
  }
  description->summary = summary.release();
  return DType(std::move(description));
}

DType DType::native() const {
  if (is_native()) return *this;
  if (kind() == Kind::Subarray) return subarray(base().native(), description_->shape);
  if (kind() == Kind::Record) {
    std::vector<Field> straight = description_->fields;
    for (Field& field : straight) field.dtype = field.dtype.native();
    return record(std::move(straight), itemsize());
  }
  std::vector<Part> straight = summary().parts;
  for (Part& part : straight) part.swapped = false;
  return custom(name(), itemsize(), std::move(straight));
}

bool DType::matches(const DType& other) const {
  if (description_ == other.description_) return true;
  // The full names are compared too. If a record cannot be parsed back from its name, it is loaded
  // as an opaque type, whose plain name still has the titles.
  return itemsize() == other.itemsize() &&
         (summary().plain_name == other.summary().plain_name || name() == other.name()) &&
         std::ranges::equal(parts(), other.parts(), same_bytes);
}

bool operator==(const DType& a, const DType& b) {
  return a.description_ == b.description_ ||
         (a.matches(b) && std::ranges::equal(a.parts(), b.parts()));
}

namespace detail {

const DType* StandardType::dtype() const {
  static const auto& dtypes = *[] {
    auto* all = new std::vector<std::optional<DType>>;
    for (const StandardType& type : kStandardTypes) all->push_back(DType::find(type.name));
    return all;
  }();
  const std::optional<DType>& own = dtypes[this - kStandardTypes.data()];
  return own ? &*own : nullptr;
}

const StandardType* standard_type(const DType& dtype) { return dtype.description_->standard; }

}  // namespace detail
}  // namespace devferry
