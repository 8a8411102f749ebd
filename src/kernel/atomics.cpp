#include "kernel/atomics.hpp"

#include <array>
#include <optional>

#include "kernel/source_scan.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

constexpr std::string_view kAnyType = "i32 u32 i64 u64 f32 f64";
constexpr std::string_view kIntegers = "i32 u32 i64 u64";

struct Operation {
  std::string_view name;
  std::string_view types;
  /// The value to store, as C. `$` stands for the element's current value.
  std::string_view update;
  /// The operator of an update that must wrap around in signed integers too.
  char wrapping = '\0';
};

constexpr auto kOperations = std::to_array<Operation>({
    {"add", kAnyType, "$ + value", '+'},
    {"min", kAnyType, "value < $ ? value : $"},
    {"max", kAnyType, "value > $ ? value : $"},
    {"exch", kAnyType, "value"},
    {"cas", kAnyType, "value"},
    {"sub", kAnyType, "$ - value", '-'},
    {"and", kIntegers, "$ & value"},
    {"or", kIntegers, "$ | value"},
    {"xor", kIntegers, "$ ^ value"},
    {"inc", "u32 u64", "$ >= value ? 0 : $ + 1"},
    {"dec", "u32 u64", "$ == 0 || $ > value ? value : $ - 1"},
    {"nanmin", "f32 f64", "value < $ || $ != $ ? value : $"},
    {"nanmax", "f32 f64", "value > $ || $ != $ ? value : $"},
});

/// One `dv_atomic_*` function. Its parameters are the pointer `p` and the operand `value`, and
/// "cas" has `expected` between them.
struct Atomic {
  const Operation& operation;
  std::string_view type;
  std::string_view space;

  bool is_float() const { return type.front() == 'f'; }
  bool is_wide() const { return type.ends_with("64"); }
  std::string name() const { return concat("dv_atomic_", operation.name, '_', type, '_', space); }
  std::string c_type() const { return concat("dv_", type); }
  std::string bits_type() const { return is_wide() ? "dv_u64" : "dv_u32"; }
  std::string pointer_to(const std::string& element) const {
    return concat(space == "global" ? "DV_GLOBAL " : "DV_IN_SHARED ", element, '*');
  }

  /// The C expression for the value to store, given the expression `old` for the current value.
  std::string updated(const std::string& old) const {
    if (operation.wrapping != '\0' && !is_float()) {
      return concat('(', c_type(), ")((", bits_type(), ')', old, ' ', operation.wrapping, " (",
                    bits_type(), ")value)");
    }
    std::string text;
    for (const char character : operation.update) {
      text += character == '$' ? old : std::string(1, character);
    }
    return text;
  }
};

/// The language's built-in call that implements `atomic`, if it has one.
std::optional<std::string_view> native_call(const Atomic& atomic,
                                            const AtomicSpellings& spellings) {
  for (const NativeAtomic& native : spellings.native) {
    if (native.operation == atomic.operation.name && mentions(native.types, atomic.type)) {
      return native.call;
    }
  }
  return std::nullopt;
}

std::string body(const Atomic& atomic, const Dialect& dialect) {
  const AtomicSpellings& spellings = dialect.atomics;
  const bool is_cas = atomic.operation.name == "cas";
  // On the host one thread runs a whole block, so nothing else touches its shared memory.
  if (dialect.is_host_code && atomic.space == "shared") {
    return concat("  ", atomic.c_type(), " old = *p;\n  ",
                  is_cas ? "if (!__builtin_memcmp(&old, &expected, sizeof old)) " : "",
                  "*p = ", atomic.updated("old"), ";\n  return old;\n");
  }
  if (const std::optional<std::string_view> call = native_call(atomic, spellings)) {
    return concat("  return ", *call, ";\n");
  }
  const std::string bits = atomic.bits_type();
  const std::string_view swap_function =
      atomic.is_wide() ? spellings.compare_and_swap_64 : spellings.compare_and_swap_32;
  const std::string swap =
      concat(swap_function, "((", atomic.pointer_to(bits), ")p, old.bits, next.bits)");
  const std::string unions =
      concat("  union { ", atomic.c_type(), " number; ", bits, " bits; } old, next;\n");
  if (is_cas) {
    return concat(unions, "  old.number = expected;\n  next.number = value;\n  old.bits = ", swap,
                  ";\n  return old.number;\n");
  }
  const std::string guess =
      spellings.plain_read_is_race ? "0" : concat("*(volatile ", atomic.pointer_to(bits), ")p");
  return concat(unions, "  old.bits = ", guess, ";\n  for (;;) {\n",
                "    next.number = ", atomic.updated("old.number"), ";\n    ", bits,
                " seen = ", swap, ";\n    if (seen == old.bits) return old.number;\n",
                "    old.bits = seen;\n  }\n");
}

}  // namespace

std::string atomic_functions(std::string_view source, const Dialect& dialect) {
  std::string text;
  if (source.find("dv_atomic_") == std::string_view::npos) return text;
  for (const Operation& operation : kOperations) {
    for (const std::string_view type : {"i32", "u32", "i64", "u64", "f32", "f64"}) {
      for (const std::string_view space : {"global", "shared"}) {
        const Atomic atomic{operation, type, space};
        if (!mentions(operation.types, type) || !mentions(source, atomic.name())) continue;
        if (atomic.is_wide()) text += dialect.atomics.enable_64_bits;
        const std::string own = atomic.c_type();
        text += concat("DV_FUNCTION ", own, ' ', atomic.name(), '(', atomic.pointer_to(own), " p, ",
                       operation.name == "cas" ? own + " expected, " : "", own, " value) {\n",
                       body(atomic, dialect), "}\n");
      }
    }
  }
  return text;
}

}  // namespace devferry::detail
