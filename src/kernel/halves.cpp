#include "kernel/halves.hpp"

#include <array>

#include "array/copy_kernel_conversion.hpp"
#include "kernel/source_scan.hpp"
#include "layout/number_types.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

struct Real {
  std::string_view code;
  NumberType type;

  std::string pun(std::string_view name) const {
    return concat("  union { dv_", code, " number; dv_u", 8 * traits_of(type).size, " bits; } ",
                  name, ";\n");
  }
};

constexpr auto kHalves =
    std::to_array<Real>({{"f16", NumberType::Float16}, {"bf16", NumberType::BFloat16}});
constexpr auto kWider = std::to_array<Real>({{"f32", NumberType::Float32},
                                             {"f64", NumberType::Float64},
                                             {"i64", NumberType::Int64},
                                             {"u64", NumberType::UInt64}});

std::string conversion_if_mentioned(std::string_view source, const Real& to, const Real& from) {
  const std::string name = concat("dv_", to.code, "_from_", from.code);
  if (!mentions(source, name)) return "";
  return concat(conversion_function(name + "_bits", to.type, from.type), "DV_FUNCTION dv_", to.code,
                ' ', name, "(dv_", from.code, " value) {\n", from.pun("from"), to.pun("to"),
                "  from.number = value;\n  to.bits = ", name,
                "_bits(from.bits);\n  return to.number;\n}\n");
}

}  // namespace

std::string half_functions(std::string_view source) {
  std::string text;
  for (const Real& half : kHalves) {
    std::string functions = conversion_if_mentioned(source, kWider.front(), half);
    for (const Real& wider : kWider) functions += conversion_if_mentioned(source, half, wider);
    if (functions.empty() && !mentions(source, concat("dv_", half.code))) continue;
    text += concat("typedef dv_u16 dv_", half.code, ";\n", functions);
  }
  return text;
}

}  // namespace devferry::detail
