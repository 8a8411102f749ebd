#include "kernel/specialization.hpp"

#include <set>
#include <string_view>

#include "kernel/atomics.hpp"
#include "kernel/halves.hpp"
#include "kernel/host_entry.hpp"
#include "kernel/source_scan.hpp"
#include "runtime/dialect.hpp"
#include "support/sha256.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

// The macros for array parameters. Offsets and strides are in elements, not bytes.
constexpr std::string_view kArrays = R"(
#define DV_ARRAY(type, rank, name) DV_GLOBAL type* name##_base, dv_layout##rank name
#define DV_PASS(name) name##_base, name
#define DV_DATA(name) (name##_base + name.offset)
#define DV_SHAPE(name, axis) (name.shape[axis])
#define DV_STRIDE(name, axis) (name.stride[axis])
#define DV_AT1(name, i) (name##_base[name.offset + (i) * name.stride[0]])
#define DV_AT2(name, i, j) \
  (name##_base[name.offset + (i) * name.stride[0] + (j) * name.stride[1]])
#define DV_AT3(name, i, j, k) \
  (name##_base[name.offset + (i) * name.stride[0] + (j) * name.stride[1] + (k) * name.stride[2]])
#define DV_WRAP(index, extent) dv_wrap(index, extent)
DV_FUNCTION dv_i64 dv_wrap(dv_i64 index, dv_i64 extent) {
  return index < 0 ? index + extent : index;
}
typedef struct { dv_i64 offset; } dv_layout0;
)";

// The helpers for bounds checking. `dv_fault` points to a `Fault`, and indexes its members as
// 64-bit words.
constexpr std::string_view kBounds = R"(
#define DV_FAULT_PARAMETER DV_GLOBAL dv_i64* dv_fault
DV_FUNCTION int dv_has_fault(DV_FAULT_PARAMETER) {
  return *(volatile DV_GLOBAL dv_u32*)dv_fault != 0;
}
DV_FUNCTION int dv_in_bounds(DV_FAULT_PARAMETER, dv_i64 index, dv_i64 extent, int axis, int line) {
  if (index >= -extent && index < extent) return 1;
  if (!dv_has_fault(dv_fault) && !dv_atomic_cas_u32_global((DV_GLOBAL dv_u32*)dv_fault, 0, 1)) {
    dv_fault[1] = index;
    dv_fault[2] = extent;
    dv_fault[3] = axis;
    dv_fault[4] = line;
  }
  return 0;
}
)";

std::string layout_types(const Signature& signature) {
  std::set<std::size_t> ranks;
  for (const Parameter& parameter : signature.parameters) ranks.insert(parameter.rank);
  // Ranks 1 to 4 are always defined, because other functions in a hand-written source may use them.
  ranks.insert({1, 2, 3, 4});
  ranks.erase(0);
  std::string text;
  for (const std::size_t rank : ranks) {
    text += concat("typedef struct { dv_i64 offset, shape[", rank, "], stride[", rank,
                   "]; } dv_layout", rank, ";\n");
  }
  return text;
}

}  // namespace

std::string BuildInput::key(const std::string& binary_key) const {
  std::string all = concat(binary_key.size(), ':', binary_key, source.size(), ':', source);
  for (const std::string& option : options) all += concat(option.size(), ':', option);
  return sha256(all);
}

BuildInput build_input(const Specialization& specialization, const Kernel::Options& options,
                       const Dialect& dialect) {
  const auto& [source, name, signature, has_dynamic_shared, binaries, functions] = specialization;
  const std::string_view bounds = options.boundscheck ? kBounds : "";
  BuildInput input{dialect_prelude(dialect), {}};
  if (options.language == "portable") {
    input.source += dialect.no_fusing_pragma;
    if (has_barriers(source)) input.source += dialect.barrier_workarounds;
    if (!dialect.no_fusing_option.empty()) input.options.emplace_back(dialect.no_fusing_option);
  }
  input.options.insert(input.options.end(), options.compiler_options.begin(),
                       options.compiler_options.end());

  input.source +=
      concat(kArrays, layout_types(signature), atomic_functions(concat(bounds, source), dialect),
             bounds, half_functions(source));
  for (const auto& [word, text] : dialect.on_demand) {
    if (mentions(source, word)) input.source += text;
  }
  if (dialect.is_host_code) {
    input.source += host_prologue(
        source, name, options.boundscheck || has_dynamic_shared || !signature.parameters.empty());
  }
  input.source += concat("#line 1 \"", name, "\"\n", source, '\n');
  if (dialect.is_host_code) {
    input.source += host_epilogue(specialization, options.boundscheck);
  }
  return input;
}

}  // namespace devferry::detail
