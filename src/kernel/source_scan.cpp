#include "kernel/source_scan.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <optional>
#include <span>
#include <stdexcept>

#include "support/text.hpp"

namespace devferry::detail {
namespace {

using Tokens = std::vector<std::string_view>;
using Declaration = std::span<const std::string_view>;

constexpr std::string_view kDynamicShared = "DV_DYNAMIC_SHARED_PARAMETER";

/// Splits `source` into words and single characters, dropping comments and white space.
Tokens tokenize(std::string_view source) {
  Tokens tokens;
  while (!source.empty()) {
    std::size_t length = 1;
    if (source.starts_with("//")) {
      length = source.find('\n');
    } else if (source.starts_with("/*")) {
      length = std::min(source.find("*/", 2), source.size()) + 2;
    } else if (std::isspace(static_cast<unsigned char>(source.front())) == 0) {
      const auto* end = std::find_if_not(source.begin(), source.end(), is_word_character);
      length = std::max<std::size_t>(end - source.begin(), 1);
      tokens.push_back(source.substr(0, length));
    }
    source.remove_prefix(std::min(length, source.size()));
  }
  return tokens;
}

/// The parameter declarations of `void name(...)`, or `nullopt` unless that occurs exactly once.
std::optional<std::vector<Declaration>> find_parameters(const Tokens& tokens,
                                                        std::string_view name) {
  const Tokens head = {"void", name, "("};
  const auto found = std::search(tokens.begin(), tokens.end(), head.begin(), head.end());
  if (found == tokens.end() ||
      found != std::find_end(tokens.begin(), tokens.end(), head.begin(), head.end())) {
    return std::nullopt;
  }
  std::vector<Declaration> parameters;
  auto start = found + std::ssize(head);
  int depth = 0;
  for (auto token = start; token != tokens.end(); ++token) {
    if (depth == 0 && (*token == "," || *token == ")")) {
      const Declaration declaration(start, token);
      const bool is_void = declaration.size() == 1 && declaration.front() == "void";
      if (!declaration.empty() && !is_void) parameters.push_back(declaration);
      if (*token == ")") return parameters;
      start = token + 1;
    } else if (*token == "(") {
      ++depth;
    } else if (*token == ")") {
      --depth;
    }
  }
  return std::nullopt;
}

bool contains(Declaration declaration, std::string_view token) {
  return std::ranges::find(declaration, token) != declaration.end();
}

bool is_dynamic_shared(Declaration declaration) { return contains(declaration, kDynamicShared); }

/// Whether `declaration` is simple enough to check without a preprocessor or a compiler.
bool is_checkable(Declaration declaration) {
  if (declaration.front() == "DV_FAULT_PARAMETER" || contains(declaration, "DV_ARRAY")) return true;
  return declaration.size() > 1 && !contains(declaration, "#") && !contains(declaration, "(") &&
         !contains(declaration, "<");
}

/// Whether `declaration` has OpenCL's `local` qualifier. The qualifier comes before a `*`, which
/// distinguishes it from a parameter named `local`.
bool is_local_memory(Declaration declaration) {
  const Declaration target(declaration.begin(), std::ranges::find(declaration, "*"));
  return target.size() < declaration.size() &&
         (contains(target, "__local") || contains(target, "local"));
}

struct CNumber {
  std::string_view word;
  char letter;
  std::int64_t itemsize;
};

// The first entry whose word occurs in a declaration gives its type, so `long int` has 8 bytes.
// One-byte types are left out, because a pointer to bytes may be used for data of any type.
constexpr std::array<CNumber, 24> kCNumbers{{
    {"float", 'f', 4},   {"dv_f32", 'f', 4},   {"double", 'f', 8},  {"dv_f64", 'f', 8},
    {"short", 'i', 2},   {"dv_i16", 'i', 2},   {"ushort", 'u', 2},  {"dv_u16", 'u', 2},
    {"long", 'i', 8},    {"dv_i64", 'i', 8},   {"int64_t", 'i', 8}, {"ulong", 'u', 8},
    {"dv_u64", 'u', 8},  {"uint64_t", 'u', 8}, {"int", 'i', 4},     {"dv_i32", 'i', 4},
    {"int32_t", 'i', 4}, {"uint", 'u', 4},     {"dv_u32", 'u', 4},  {"uint32_t", 'u', 4},
    {"dv_c64", 'c', 8},  {"dv_c128", 'c', 16}, {"dv_f16", 'f', 2},  {"dv_bf16", 'E', 2},
}};

/// The type that `declaration` names, if that is a plain number and no macro could have changed it.
std::optional<CNumber> declared_number(Declaration declaration, const Tokens& source) {
  const auto* number = std::ranges::find_if(
      kCNumbers, [&](const CNumber& candidate) { return contains(declaration, candidate.word); });
  if (number == kCNumbers.end() || std::ranges::count(declaration, "*") > 1) return std::nullopt;
  const Tokens macro = {"define", number->word};
  // Not `ranges::search`, whose result Clang 14 cannot instantiate from GCC's library.
  if (std::search(source.begin(), source.end(), macro.begin(), macro.end()) != source.end()) {
    return std::nullopt;
  }
  return CNumber{number->word, contains(declaration, "unsigned") ? 'u' : number->letter,
                 number->itemsize};
}

/// Whether the C type `number` is compatible with `parameter`. Signedness may differ, and a pointer
/// to complex numbers may be declared as a pointer to their parts. A pointer to plain bytes, or to
/// a type that C lacks such as `float16`, may be declared with any of C's types. By value, a 16-bit
/// float may be declared as a 16-bit integer, which gets its bits.
bool is_compatible(const CNumber& number, const Parameter& parameter) {
  const bool is_pointer = parameter.form == Parameter::Form::Pointer;
  if (parameter.letter == '\0' || (is_pointer && parameter.dtype.name() == "uint8")) return true;
  if (is_half(parameter) && !number.word.ends_with("f16")) {
    return parameter.form != Parameter::Form::Number || number.itemsize == 2;
  }
  const std::int64_t itemsize = parameter.dtype.itemsize();
  if (parameter.letter == 'c' && number.letter == 'f') {
    return is_pointer && itemsize == 2 * number.itemsize;
  }
  const auto family = [](char letter) { return letter == 'u' ? 'i' : letter; };
  return family(number.letter) == family(parameter.letter) && number.itemsize == itemsize;
}

/// If `parameter` contradicts `declaration`, returns the end of the error message, which says what
/// the source declares and how to fix the mismatch.
std::optional<std::string> describe_mismatch(Declaration declaration, const Parameter& parameter,
                                             const Tokens& source) {
  using Form = Parameter::Form;
  if (is_local_memory(declaration)) {
    return concat("local memory: declare it in the kernel with a constant size, or use ",
                  kDynamicShared);
  }
  if (const auto number = declared_number(declaration, source);
      number && !is_compatible(*number, parameter)) {
    return concat("of the type ", number->word, ": write ",
                  number_name(number->letter, number->itemsize));
  }
  if (contains(declaration, "DV_ARRAY")) {
    const std::string_view rank = declaration.size() > 4 ? declaration[declaration.size() - 4] : "";
    if (parameter.form == Form::Array && rank == std::to_string(parameter.rank)) return {};
    return concat("an array with ", rank, " axes");
  }
  if (contains(declaration, "*") || contains(declaration, "[")) {
    if (parameter.form == Form::Pointer) return {};
    return concat("a pointer: write '", parameter.dtype.name(),
                  "*', or declare it with DV_ARRAY to receive its shape and strides");
  }
  if (parameter.form == Form::Array) return "not declared with DV_ARRAY";
  return {};
}

}  // namespace

bool mentions(std::string_view source, std::string_view word) {
  for (std::size_t at = source.find(word); at != std::string_view::npos;
       at = source.find(word, at + 1)) {
    const std::size_t end = at + word.size();
    if ((at == 0 || !is_word_character(source[at - 1])) &&
        (end == source.size() || !is_word_character(source[end]))) {
      return true;
    }
  }
  return false;
}

bool declares_dynamic_shared(std::string_view source, const std::string& name) {
  if (!mentions(source, kDynamicShared)) return false;
  const Tokens tokens = tokenize(source);
  const std::optional<std::vector<Declaration>> declared = find_parameters(tokens, name);
  return !declared || std::ranges::any_of(*declared, is_dynamic_shared);
}

std::vector<std::string> portable_kernel_names(std::string_view source) {
  const Tokens tokens = tokenize(source);
  std::vector<std::string> names;
  for (std::size_t i = 2; i < tokens.size(); ++i) {
    if (tokens[i - 2] == "DV_KERNEL" && tokens[i - 1] == "void") names.emplace_back(tokens[i]);
  }
  return names;
}

void check_parameter_list(std::string_view source, const std::string& name,
                          const Signature& signature, bool boundscheck) {
  const Tokens tokens = tokenize(source);
  std::optional<std::vector<Declaration>> declared = find_parameters(tokens, name);
  if (!declared) return;
  const std::size_t count = signature.parameters.size();
  if (declared->size() > count && is_dynamic_shared((*declared)[count])) {
    declared->erase(declared->begin() + static_cast<std::ptrdiff_t>(count));
  }
  if (std::ranges::any_of(*declared, is_dynamic_shared)) {
    fail<std::invalid_argument>("in kernel '", name, "', ", kDynamicShared, " must come after the ",
                                count, " parameters of its signature");
  }
  if (!std::ranges::all_of(*declared, is_checkable)) return;

  if (declared->size() != count + (boundscheck ? 1 : 0)) {
    fail<std::invalid_argument>("kernel '", name, "' has ", declared->size(),
                                " parameters in its source, but its signature ",
                                to_string(signature), " has ", count,
                                boundscheck ? ", which DV_FAULT_PARAMETER must follow" : "");
  }
  for (std::size_t i = 0; i < count; ++i) {
    if (const auto remedy = describe_mismatch((*declared)[i], signature.parameters[i], tokens)) {
      fail<std::invalid_argument>("parameter ", i + 1, " of kernel '", name, "' is ",
                                  to_string(signature.parameters[i]),
                                  " in its signature, but in its source it is ", *remedy);
    }
  }
}

}  // namespace devferry::detail
