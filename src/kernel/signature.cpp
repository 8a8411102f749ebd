#include "kernel/signature.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "devferry/error.hpp"
#include "layout/dtype_text.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

using Overlap = Parameter::Overlap;

struct Spelling {
  char letter;
  std::int64_t itemsize;
  std::string_view aliases;  ///< Accepted besides NumPy's name and type code, such as "f8".
};

constexpr std::array<Spelling, 15> kNumberTypes = {{
    {'b', 1, " bool_ boolean "},
    {'i', 1, " char "},
    {'i', 2, " short "},
    {'i', 4, " intc "},
    {'i', 8, " intp int_ long_ longlong ssize_t "},
    {'u', 1, " byte uchar "},
    {'u', 2, " ushort "},
    {'u', 4, " uintc "},
    {'u', 8, " uintp uint ulong ulonglong size_t "},
    {'f', 2, ""},
    {'E', 2, ""},
    {'f', 4, ""},
    {'f', 8, " double "},
    {'c', 8, ""},
    {'c', 16, ""},
}};

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text), rest_(text) {}

  Signature signature() {
    Signature signature;
    if (!take("(")) {
      signature.declares_result = true;
      if (!take_word("void") && !take_word("none")) {
        signature.result_nesting = item(signature.results, 0);
      }
      expect("(");
    }
    signature.nesting = items(signature.parameters, 0, false);
    if (signature.nesting.find_first_not_of("?, ") == std::string::npos) signature.nesting.clear();
    skip_spaces();
    if (!rest_.empty()) refuse("the end");
    return signature;
  }

 private:
  /// Reads up to the closing parenthesis, adds to `parameters`, and returns the nesting.
  std::string items(std::vector<Parameter>& parameters, int depth, bool are_named) {
    std::string nesting;
    while (!take(")")) {
      if (!nesting.empty()) nesting += ", ";
      if (are_named) {
        nesting += python_name() + '=';
        expect("=");
      }
      nesting += item(parameters, depth);
      if (take(",")) continue;
      expect(")");
      break;
    }
    return nesting;
  }

  std::string item(std::vector<Parameter>& parameters, int depth) {
    if (take_word("none")) return "none";
    std::string head(next_word());
    if (!take_word("tuple") && !take_word("enum")) {
      parameters.push_back(parameter());
      return "?";
    }
    if (depth == kMaxTupleDepth) refuse("fewer tuples inside each other");
    const bool is_named = head == "enum" || !take("(");
    if (is_named) {
      head += ' ' + python_name();
      expect("(");
    }
    return concat(head, '(', items(parameters, depth + 1, is_named), ')');
  }

  std::string python_name() {
    skip_spaces();
    const auto* end = std::ranges::find_if_not(rest_, [](char character) {
      return is_word_character(character) || static_cast<unsigned char>(character) >= 0x80;
    });
    std::string name(rest_.begin(), end);
    if (name.empty()) refuse("a name");
    rest_.remove_prefix(name.size());
    return name;
  }

  Parameter parameter() {
    Mode mode = Mode::ReadWrite;
    if (take_word("const")) {
      mode = Mode::Read;
    } else if (take_word("out")) {
      mode = Mode::Write;
    }
    Overlap overlap = Overlap::Any;
    if (take_word("unshifted")) {
      overlap = Overlap::Unshifted;
    } else if (take_word("apart")) {
      overlap = Overlap::Apart;
    }
    Parameter parameter = element();
    parameter.overlap = overlap;
    parameter.mode = mode;
    const bool is_record = parameter.dtype.kind() == DType::Kind::Record;
    if (take("*")) {
      parameter.form = Parameter::Form::Pointer;
    } else if (take("[")) {
      axes(parameter);
    } else if (is_record) {
      parameter.form = Parameter::Form::Array;
    } else if (parameter.letter == '\0' || mode == Mode::Write) {
      refuse("'[' or '*', since that cannot be passed by value,");
    }
    return parameter;
  }

  Parameter element() {
    const std::string name(next_word());
    if (rest_.starts_with('{')) {
      std::optional<DType> record = take_record(rest_);
      if (!record) refuse("a record of numbers, strings and dates");
      return {.dtype = *std::move(record)};
    }
    if (name.empty()) refuse("a type");
    rest_.remove_prefix(name.size());
    for (const auto& [letter, itemsize, aliases] : kNumberTypes) {
      const std::string own = number_name(letter, itemsize);
      if (name == own || (letter != 'E' && name == concat(letter, itemsize)) ||
          aliases.find(concat(' ', name, ' ')) != std::string_view::npos) {
        return {.dtype = DType(own), .letter = letter};
      }
    }
    std::optional<DType> other = DType::find(name);
    if (!other) {
      fail<TypeError>("signature '", text_, "': there is no type '", name,
                      "'; types have NumPy's names, such as float32 and int32");
    }
    return {.dtype = *std::move(other)};
  }

  void axes(Parameter& parameter) {
    parameter.form = Parameter::Form::Array;
    std::optional<std::size_t> unit_axis;
    if (take("(")) {
      expect(")");
    } else {
      do {
        expect(":");
        if (take(":")) {
          if (unit_axis) refuse("only one '::1'");
          expect("1");
          unit_axis = parameter.rank;
        }
        if (++parameter.rank > kMaxRank) refuse("at most 64 axes");
      } while (take(","));
    }
    if (unit_axis && *unit_axis != 0 && *unit_axis + 1 != parameter.rank) {
      refuse("'::1' on the first or last axis only");
    }
    if (unit_axis) parameter.order = *unit_axis + 1 == parameter.rank ? Order::C : Order::Fortran;
    expect("]");
  }

  void skip_spaces() {
    while (!rest_.empty() && std::isspace(static_cast<unsigned char>(rest_.front())) != 0) {
      rest_.remove_prefix(1);
    }
  }

  std::string_view next_word() {
    skip_spaces();
    std::size_t length = 0;
    while (length < rest_.size() && is_word_character(rest_[length])) ++length;
    return rest_.substr(0, length);
  }

  bool take_word(std::string_view word) { return next_word() == word && take(word); }

  bool take(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!take(token)) refuse(concat('\'', token, '\''));
  }

  [[noreturn]] void refuse(std::string_view wanted) const {
    fail<std::invalid_argument>("signature '", text_, "': expected ", wanted, " at column ",
                                text_.size() - rest_.size() + 1,
                                "; a signature looks like 'void(float32[:, ::1], int32)'");
  }

  std::string_view text_;
  std::string_view rest_;
};

/// `nesting` with each `?` replaced by the next of `parameters`.
std::string filled(std::string_view nesting, const std::vector<Parameter>& parameters) {
  std::string text;
  auto next = parameters.begin();
  for (const char character : nesting) {
    text += character == '?' ? to_string(*next++) : std::string(1, character);
  }
  return text;
}

}  // namespace

std::size_t Signature::argument_number(std::size_t index) const {
  if (nesting.empty()) return index + 1;
  std::size_t number = 1;
  int depth = 0;
  for (const char character : nesting) {
    if (character == '?' && index-- == 0) break;
    depth += character == '(' ? 1 : character == ')' ? -1 : 0;
    if (character == ',' && depth == 0) ++number;
  }
  return number;
}

std::int64_t stride_unit(const DType& dtype) {
  return dtype.kind() == DType::Kind::Record ? 1 : dtype.itemsize();
}

std::int64_t kernel_alignment(const DType& dtype) {
  return dtype.kind() == DType::Kind::Record ? std::gcd(dtype.itemsize(), 8) : dtype.itemsize();
}

bool is_word_character(char character) {
  return std::isalnum(static_cast<unsigned char>(character)) != 0 || character == '_';
}

Signature Signature::parse(std::string_view text) { return Parser(text).signature(); }

std::string number_name(char letter, std::int64_t itemsize) {
  switch (letter) {
    case 'b':
      return "bool";
    case 'i':
      return concat("int", 8 * itemsize);
    case 'u':
      return concat("uint", 8 * itemsize);
    case 'f':
      return concat("float", 8 * itemsize);
    case 'E':
      return "bfloat16";
    default:
      return concat("complex", 8 * itemsize);
  }
}

std::string to_string(const Parameter& parameter) {
  std::string text = parameter.dtype.name();
  if (parameter.form == Parameter::Form::Number) return text;
  if (parameter.overlap != Overlap::Any) {
    text.insert(0, parameter.overlap == Overlap::Apart ? "apart " : "unshifted ");
  }
  if (parameter.mode != Mode::ReadWrite) {
    text.insert(0, parameter.mode == Mode::Read ? "const " : "out ");
  }
  if (parameter.form == Parameter::Form::Pointer) return text + '*';
  text += parameter.rank == 0 ? "[()" : "[";
  for (std::size_t axis = 0; axis < parameter.rank; ++axis) {
    const bool is_unit = (parameter.order == Order::C && axis + 1 == parameter.rank) ||
                         (parameter.order == Order::Fortran && axis == 0);
    text += concat(axis > 0 ? ", " : "", is_unit ? "::1" : ":");
  }
  return text + ']';
}

std::string to_string(const Signature& signature) {
  std::string text = filled(signature.result_nesting, signature.results);
  text += text.empty() ? "void(" : "(";
  if (!signature.nesting.empty()) {
    return concat(text, filled(signature.nesting, signature.parameters), ')');
  }
  for (const Parameter& parameter : signature.parameters) {
    if (text.back() != '(') text += ", ";
    text += to_string(parameter);
  }
  return text + ')';
}

}  // namespace devferry::detail
