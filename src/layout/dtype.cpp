#include "devferry/dtype.hpp"

#include <algorithm>
#include <unordered_set>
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

void append_parts(std::vector<DType::Part>& parts, const DType& dtype, std::int64_t offset) {
  for (DType::Part part : dtype.parts()) {
    part.offset += offset;
    parts.push_back(part);
  }
}

void check_fields(std::span<const DType::Field> fields, std::int64_t itemsize) {
  std::unordered_set<std::string_view> used;
  const auto use = [&](const std::string& key) {
    if (!used.insert(key).second)
      fail<TypeError>("DType: a record uses the name '", key, "' twice");
  };
  for (const DType::Field& field : fields) {
    if (field.offset < 0 || field.offset > itemsize ||
        field.dtype.itemsize() > itemsize - field.offset) {
      fail<TypeError>("DType: the field '", field.name, "', of ", field.dtype.itemsize(),
                      " bytes at offset ", field.offset, ", is not inside ", itemsize, " bytes");
    }
    use(field.name);
    if (field.title) use(*field.title);
  }
}

}  // namespace

DType::Description::Description(std::string name, std::int64_t itemsize, std::vector<Part> parts)
    : name(std::move(name)), itemsize(itemsize), parts(std::move(parts)), plain_name(this->name) {
  if (itemsize < 0) fail<TypeError>("DType '", plain_name, "': item size ", itemsize, " < 0");
  for (const Part& part : this->parts) {
    if (part.offset < 0 || part.size <= 0 || part.size > itemsize - part.offset || part.word <= 0 ||
        part.size % part.word != 0) {
      fail<TypeError>("DType '", plain_name, "': a part of ", part.size, " bytes at offset ",
                      part.offset, " is not whole words inside ", itemsize, " bytes");
    }
  }
  std::ranges::stable_sort(this->parts, {}, &Part::offset);

  std::int64_t covered = 0;
  for (Part& part : this->parts) {
    part.swapped = part.swapped && part.word > 1;
    native = native && !part.swapped;
    padded = padded || part.offset > covered;
    covered = std::max(covered, part.offset + part.size);
  }
  padded = padded || covered < itemsize;
}

DType::DType(Description description)
    : description_(std::make_shared<const Description>(std::move(description))) {}

DType::DType(std::string_view name) : DType(require(name)) {}

std::optional<DType> DType::find(std::string_view name) {
  static const auto& descriptions = *[] {
    auto* all = new std::vector<Description>;
    for (const detail::StandardType& type : kStandardTypes) {
      if (type.bits % 8 != 0) continue;
      const std::int64_t size = type.bits / 8;
      const Part whole{0, size, type.kind == Kind::Complex ? size / 2 : size};
      Description& description =
          all->emplace_back(std::string(type.name), size, std::vector{whole});
      description.kind = type.kind;
      description.standard = &type;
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

DType DType::record(std::vector<Field> fields, std::int64_t itemsize) {
  check_fields(fields, itemsize);
  std::vector<Part> parts;
  detail::RecordText name;
  detail::RecordText plain_name;
  for (const Field& field : fields) {
    append_parts(parts, field.dtype, field.offset);
    name.add(field.title, field.name, field.dtype.name(), field.offset);
    plain_name.add(std::nullopt, field.name, field.dtype.description_->plain_name, field.offset);
  }
  Description description(std::move(name).finish(itemsize), itemsize, std::move(parts));
  description.plain_name = std::move(plain_name).finish(itemsize);
  description.kind = Kind::Record;
  description.fields = std::move(fields);
  return DType(std::move(description));
}

DType DType::subarray(const DType& base, std::vector<std::int64_t> shape) {
  if (shape.empty()) return base;
  std::int64_t itemsize = base.itemsize();
  for (const std::int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(itemsize, extent, &itemsize)) {
      fail<TypeError>("DType: a subarray of ", base.name(), " cannot have shape ", shape);
    }
  }

  // Checkpoints store these parts, so the rule is fixed: a block of simple elements is one part,
  // and a block of records or subarrays repeats their parts.
  std::vector<Part> parts;
  const bool is_simple = base.kind() != Kind::Record && base.kind() != Kind::Subarray &&
                         base.parts().size() == 1 && !base.has_padding();
  if (is_simple && itemsize > 0) {
    parts = {base.parts().front()};
    parts.front().size = itemsize;
  } else if (!base.parts().empty()) {
    for (std::int64_t offset = 0; offset < itemsize; offset += base.itemsize()) {
      append_parts(parts, base, offset);
    }
  }
  Description description(detail::subarray_text(base.name(), shape), itemsize, std::move(parts));
  description.plain_name = detail::subarray_text(base.description_->plain_name, shape);
  description.kind = Kind::Subarray;
  description.base = base.description_;
  description.shape = std::move(shape);
  return DType(std::move(description));
}

DType DType::custom(std::string name, std::int64_t itemsize, std::vector<Part> parts) {
  Description description(std::move(name), itemsize, std::move(parts));
  if (const std::optional<DType> standard = find(description.name)) {
    if (itemsize == standard->itemsize() &&
        std::ranges::equal(description.parts, standard->parts(), same_bytes)) {
      if (description.native) return *standard;
      description.kind = standard->kind();
      description.standard = standard->description_->standard;
    }
  } else if (const std::optional<DType> composite =
                 detail::parse_composite(description.name, itemsize, description.parts)) {
    // The name stays as given, even if it escapes a letter that `record` would not.
    Description structured = *composite->description_;
    structured.name = std::move(description.name);
    return DType(std::move(structured));
  }
  return DType(std::move(description));
}

DType DType::native() const {
  if (is_native()) return *this;
  if (description_->standard != nullptr) return *description_->standard->dtype();
  Description description = *description_;
  description.native = true;
  for (Part& part : description.parts) part.swapped = false;
  for (Field& field : description.fields) field.dtype = field.dtype.native();
  if (description.base) description.base = base().native().description_;
  return DType(std::move(description));
}

bool DType::matches(const DType& other) const {
  if (description_ == other.description_) return true;
  // A record that is read back as opaque has only its full name to be recognized by.
  return itemsize() == other.itemsize() &&
         (description_->plain_name == other.description_->plain_name || name() == other.name()) &&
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
