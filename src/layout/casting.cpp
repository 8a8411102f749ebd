#include "layout/casting.hpp"

#include <array>
#include <cstddef>

#include "devferry/error.hpp"
#include "layout/number_types.hpp"
#include "layout/standard_types.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

/// The `NumberType` of each row of `kStandardTypes`.
constexpr auto kNumberTypes = [] {
  std::array<std::optional<NumberType>, kStandardTypes.size()> types{};
  for (std::size_t row = 0; row < types.size(); ++row) {
    for (std::size_t type = 0; type < kNumberTypeCount; ++type) {
      if (kNumberTraits[type].name == kStandardTypes[row].name) {
        types[row] = static_cast<NumberType>(type);
      }
    }
  }
  return types;
}();

/// What NumPy with ml_dtypes says, for two different types. It is not always right: `int64` to
/// `float64`, and `uint8` to the `float8` types, count as safe.
bool is_safe(NumberType to_type, NumberType from_type) {
  const NumberTraits& to = traits_of(part_type(to_type));
  const NumberTraits& from = traits_of(part_type(from_type));
  if (traits_of(to_type).kind < traits_of(from_type).kind) return false;
  if (from.kind == NumberKind::Bool) return true;
  if (to.kind != NumberKind::Float) return to.size > from.size;
  if (from.kind != NumberKind::Float) return from.size == 1 || to.size > from.size || to.size == 8;
  return &to == &from || (to.size > from.size && to_type != NumberType::Float16);
}

Casting strictest_rule_for(const Conversion& conversion) {
  const NumberType to = conversion.dst.type;
  const NumberType from = conversion.src.type;
  if (is_safe(to, from)) return Casting::Safe;
  return traits_of(to).kind >= traits_of(from).kind ? Casting::SameKind : Casting::Unsafe;
}

std::string describe(const NumberFormat& format) {
  return concat(format.swapped ? "swapped " : "", traits_of(format.type).name);
}

}  // namespace

std::string_view name_of(Casting casting) {
  switch (casting) {
    case Casting::No:
      return "no";
    case Casting::Equiv:
      return "equiv";
    case Casting::Safe:
      return "safe";
    case Casting::SameKind:
      return "same_kind";
    case Casting::Unsafe:
      break;
  }
  return "unsafe";
}

std::optional<NumberFormat> number_format(const DType& dtype) {
  const StandardType* row = standard_type(dtype);
  if (row == nullptr) return std::nullopt;
  const std::optional<NumberType> type = kNumberTypes[row - kStandardTypes.data()];
  if (!type) return std::nullopt;
  return NumberFormat{*type, traits_of(*type).size, !dtype.is_native()};
}

std::optional<Conversion> find_conversion(const DType& dst, const DType& src, Casting casting) {
  const std::optional<NumberFormat> to = number_format(dst);
  const std::optional<NumberFormat> from = number_format(src);
  if (!to || !from || to->type == from->type) return std::nullopt;
  const Conversion conversion{*to, *from};
  return casting >= strictest_rule_for(conversion) ? std::optional(conversion) : std::nullopt;
}

std::optional<Conversion> require_cast(const DType& dst, const DType& src, Casting casting,
                                       std::string_view operation) {
  if (dst.matches(src)) {
    if (casting == Casting::No && dst != src) {
      fail<TypeError>(operation, ": the destination and the source hold ", dst.name(),
                      " in different byte orders, which casting='no' refuses");
    }
    return std::nullopt;
  }
  const std::optional<Conversion> conversion = find_conversion(dst, src, Casting::Unsafe);
  if (conversion && casting >= strictest_rule_for(*conversion)) return conversion;

  const std::string mismatch =
      concat(operation, ": the destination holds ", dst.name(), " but the source ", src.name());
  if (!conversion) {
    fail<TypeError>(mismatch, ", and devferry does not convert ",
                    number_format(src) ? "to " + dst.name() : "from " + src.name(),
                    " under any casting rule");
  }
  fail<TypeError>(mismatch, ", which casting='", name_of(casting),
                  "' refuses; a copy with casting='", name_of(strictest_rule_for(*conversion)),
                  "' converts it");
}

std::string describe(const Conversion& conversion) {
  return concat(describe(conversion.src), " to ", describe(conversion.dst));
}

}  // namespace devferry::detail
