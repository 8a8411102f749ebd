#include "kernel/atomics.hpp"

#include <optional>

#include "kernel/source_scan.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

/// One function. Its parameters are the pointer `p`, for "cas" the `expected` value, and `value`.
struct Atomic {
  std::string_view operation;
  std::string_view type;
  std::string_view space;

  bool is_float() const { return type.front() == 'f'; }
  bool is_wide() const { return type.ends_with("64"); }
  std::string name() const { return concat("dv_atomic_", operation, '_', type, '_', space); }
  std::string c_type() const { return concat("dv_", type); }
  std::string bits_type() const { return is_wide() ? "dv_u64" : "dv_u32"; }
  std::string pointer_to(const std::string& element) const {
    return concat(space == "global" ? "DV_GLOBAL " : "DV_IN_SHARED ", element, '*');
  }

  /// What to store, given the `old` value.
  std::string updated(const std::string& old) const {
    if (operation == "min") return concat("value < ", old, " ? value : ", old);
    if (operation == "max") return concat("value > ", old, " ? value : ", old);
    if (operation != "add") return "value";
    if (is_float()) return concat(old, " + value");
    return concat('(', c_type(), ")((", bits_type(), ')', old, " + (", bits_type(), ")value)");
  }
};

/// An expression for the old value, if the language has this operation itself.
std::optional<std::string> native_call(const Atomic& atomic, Language language) {
  const bool adds = atomic.operation == "add";
  const bool orders = atomic.operation == "min" || atomic.operation == "max";
  if (language == Language::Cuda) {
    if (adds && atomic.type == "i64") return "(dv_i64)atomicAdd((dv_u64*)p, (dv_u64)value)";
    if (adds) return "atomicAdd(p, value)";
    if (orders && !atomic.is_float()) {
      return atomic.operation == "min" ? "atomicMin(p, value)" : "atomicMax(p, value)";
    }
  } else if (atomic.is_float()) {
    return std::nullopt;
  } else if (language == Language::HostC) {
    if (adds) return "__atomic_fetch_add(p, value, __ATOMIC_RELAXED)";
  } else if (adds || (orders && !atomic.is_wide())) {
    return concat(atomic.is_wide() ? "atom_" : "atomic_", atomic.operation, "(p, value)");
  }
  return std::nullopt;
}

std::string_view compare_and_swap(const Atomic& atomic, Language language) {
  if (language == Language::Cuda) return "atomicCAS";
  if (language == Language::HostC) return "__sync_val_compare_and_swap";
  return atomic.is_wide() ? "atom_cmpxchg" : "atomic_cmpxchg";
}

std::string body(const Atomic& atomic, Language language) {
  const bool is_cas = atomic.operation == "cas";
  // On the host one thread runs a whole block, so nothing else touches its shared memory.
  if (language == Language::HostC && atomic.space == "shared") {
    return concat("  ", atomic.c_type(), " old = *p;\n  ",
                  is_cas ? "if (!__builtin_memcmp(&old, &expected, sizeof old)) " : "",
                  "*p = ", atomic.updated("old"), ";\n  return old;\n");
  }
  if (const std::optional<std::string> call = native_call(atomic, language)) {
    return concat("  return ", *call, ";\n");
  }
  const std::string bits = atomic.bits_type();
  const std::string swap = concat(compare_and_swap(atomic, language), "((", atomic.pointer_to(bits),
                                  ")p, old.bits, next.bits)");
  const std::string unions =
      concat("  union { ", atomic.c_type(), " number; ", bits, " bits; } old, next;\n");
  if (is_cas) {
    return concat(unions, "  old.number = expected;\n  next.number = value;\n  old.bits = ", swap,
                  ";\n  return old.number;\n");
  }
  // In OpenCL a plain read beside atomics is a race, so there the first swap does the reading.
  const std::string guess =
      language == Language::OpenCl ? "0" : concat("*(volatile ", atomic.pointer_to(bits), ")p");
  return concat(unions, "  old.bits = ", guess, ";\n  for (;;) {\n",
                "    next.number = ", atomic.updated("old.number"), ";\n    ", bits,
                " seen = ", swap, ";\n    if (seen == old.bits) return old.number;\n",
                "    old.bits = seen;\n  }\n");
}

}  // namespace

std::string atomic_functions(std::string_view source, Language language) {
  std::string text;
  if (source.find("dv_atomic_") == std::string_view::npos) return text;
  for (const std::string_view operation : {"add", "min", "max", "exch", "cas"}) {
    for (const std::string_view type : {"i32", "u32", "i64", "u64", "f32", "f64"}) {
      for (const std::string_view space : {"global", "shared"}) {
        const Atomic atomic{operation, type, space};
        if (!mentions(source, atomic.name())) continue;
        if (language == Language::OpenCl && atomic.is_wide()) {
          text += "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable\n";
        }
        const std::string own = atomic.c_type();
        text += concat("DV_FUNCTION ", own, ' ', atomic.name(), '(', atomic.pointer_to(own), " p, ",
                       operation == "cas" ? own + " expected, " : "", own, " value) {\n",
                       body(atomic, language), "}\n");
      }
    }
  }
  return text;
}

}  // namespace devferry::detail
