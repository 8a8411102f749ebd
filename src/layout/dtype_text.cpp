#include "layout/dtype_text.hpp"

#include <algorithm>
#include <charconv>
#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

#include "support/arithmetic.hpp"
#include "support/python_literal.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

using Part = DType::Part;

constexpr std::size_t kMaxDepth = 1000;
constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
constexpr std::string_view kNameCharacters =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";

/// Gives up on the name. `parse_composite` catches this, along with the errors of `DType` and of
/// checked arithmetic.
[[noreturn]] void give_up() { throw std::invalid_argument("not a record or subarray"); }

void require(bool condition) {
  if (!condition) give_up();
}

/// A parsed type, with its place in the enclosing record if it is a field.
struct Syntax {
  std::string_view simple;  ///< Empty for a record.
  std::vector<Syntax> fields;
  std::int64_t record_size = 0;
  std::vector<std::vector<std::int64_t>> shapes;  ///< Innermost first.
  std::size_t height = 0;                         ///< The levels of records and subarrays in it.

  std::string name;
  std::optional<std::string> title;
  std::int64_t offset = 0;
};

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  Syntax whole() {
    Syntax syntax = type(0);
    require(rest_.empty());
    return syntax;
  }

  /// Reads a type but not its axes.
  Syntax element(std::size_t depth) {
    Syntax syntax;
    if (take("{")) {
      require(++depth <= kMaxDepth);
      while (!take("} in ")) {
        if (!syntax.fields.empty()) require(take(", "));
        syntax.fields.push_back(field(depth));
        syntax.height = std::max(syntax.height, syntax.fields.back().height);
      }
      require(++syntax.height <= kMaxDepth);
      syntax.record_size = number();
      require(take(" bytes"));
    } else {
      syntax.simple = simple_name();
    }
    return syntax;
  }

  std::string_view rest() const { return rest_; }

 private:
  Syntax type(std::size_t depth) {
    Syntax syntax = element(depth);
    while (take("[")) {
      std::vector<std::int64_t>& shape = syntax.shapes.emplace_back(1, number());
      while (take(", ")) shape.push_back(number());
      require(take("]") && ++syntax.height <= kMaxDepth);
    }
    return syntax;
  }

  Syntax field(std::size_t depth) {
    std::optional<std::string> title;
    if (take("(")) {
      title = literal();
      require(take(", "));
    }
    std::string name = literal();
    require(take(title ? "): " : ": "));
    Syntax syntax = type(depth);
    require(take(" at "));
    syntax.offset = number();
    syntax.name = std::move(name);
    syntax.title = std::move(title);
    return syntax;
  }

  /// Includes a unit of time such as `[25us]`, which differs from axes by ending in a letter.
  std::string_view simple_name() {
    std::size_t end = skip(kNameCharacters, 0);
    require(end > 0);
    if (rest_.substr(end).starts_with('[')) {
      const std::size_t letters = skip(kDigits, end + 1);
      const std::size_t bracket = skip(kLetters, letters);
      if (bracket > letters && rest_.substr(bracket).starts_with(']')) end = bracket + 1;
    }
    const std::string_view name = rest_.substr(0, end);
    rest_.remove_prefix(end);
    return name;
  }

  std::string literal() {
    std::optional<std::string> text = take_python_literal(rest_);
    if (!text) give_up();
    return *std::move(text);
  }

  std::int64_t number() {
    const std::string_view digits = rest_.substr(0, skip(kDigits, 0));
    std::int64_t value = 0;
    require(std::from_chars(digits.data(), digits.data() + digits.size(), value).ec == std::errc());
    rest_.remove_prefix(digits.size());
    return value;
  }

  std::size_t skip(std::string_view characters, std::size_t from) const {
    return std::min(rest_.find_first_not_of(characters, from), rest_.size());
  }

  bool take(std::string_view token) {
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  std::string_view rest_;
};

/// Makes the `DType` for a syntax tree. It visits the simple types in the order in which
/// `DType::record` lists their parts, and gives each one the next unused part at its offset.
class Builder {
 public:
  explicit Builder(std::span<const Part> parts) : parts_(parts), used_(parts.size()) {}

  /// `start` is the type's offset in the whole element. Inside an empty subarray there is none.
  DType build(const Syntax& syntax, std::optional<std::int64_t> start) {
    std::vector<std::int64_t> counts;
    for (const std::vector<std::int64_t>& shape : syntax.shapes) {
      counts.push_back(std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, checked_mul));
      if (counts.back() == 0) start.reset();
    }

    const std::size_t first_used = used_offsets_.size();
    const bool is_record = syntax.simple.empty();
    DType dtype = is_record ? record(syntax, start)
                            : simple(syntax.simple, start, counts.empty() ? 1 : counts.front());
    for (std::size_t i = 0; i < counts.size(); ++i) {
      if (is_record || i > 0) use_repeats(first_used, dtype.itemsize(), counts[i]);
      dtype = DType::subarray(dtype, syntax.shapes[i]);
    }
    return dtype;
  }

 private:
  DType record(const Syntax& syntax, std::optional<std::int64_t> start) {
    std::vector<DType::Field> fields;
    for (const Syntax& field : syntax.fields) {
      DType dtype = build(field, start ? checked_add(*start, field.offset) : start);
      fields.push_back({field.name, std::move(dtype), field.offset, field.title});
    }
    return DType::record(std::move(fields), syntax.record_size);
  }

  /// The type of each of `count` elements that together make one part.
  DType simple(std::string_view name, std::optional<std::int64_t> start, std::int64_t count) {
    if (!start) {
      // Inside an empty subarray, no part tells the size or byte order.
      return DType::find(name).value_or(DType::custom(std::string(name), 0, {}));
    }
    const Part& part = use_part(*start);
    const std::int64_t size = part.size / count;
    return DType::custom(std::string(name), size, {{0, size, part.word, part.swapped}});
  }

  /// The parts that were used since `first_used` are those of one element. Uses up those of the
  /// other `count - 1`. Each step uses a part or gives up, so a huge `count` costs nothing.
  void use_repeats(std::size_t first_used, std::int64_t itemsize, std::int64_t count) {
    const std::size_t end = used_offsets_.size();
    for (std::int64_t element = 1; element < count && end > first_used; ++element) {
      for (std::size_t i = first_used; i < end; ++i) {
        use_part(checked_add(used_offsets_[i], checked_mul(element, itemsize)));
      }
    }
  }

  const Part& use_part(std::int64_t offset) {
    const std::size_t first =
        std::ranges::lower_bound(parts_, offset, {}, &Part::offset) - parts_.begin();
    require(first < parts_.size());
    const std::size_t next = first + used_[first]++;
    require(next < parts_.size() && parts_[next].offset == offset);
    used_offsets_.push_back(offset);
    return parts_[next];
  }

  std::span<const Part> parts_;
  /// At the first part of each offset, how many parts at that offset have been used.
  std::vector<std::size_t> used_;
  std::vector<std::int64_t> used_offsets_;  ///< In order of use.
};

/// A simple type in the host's byte order, from its name alone.
DType native_simple(std::string_view name) {
  if (std::optional<DType> standard = DType::find(name)) return *std::move(standard);
  std::int64_t size = 8;
  std::int64_t word = 8;
  if (!name.starts_with("datetime64") && !name.starts_with("timedelta64")) {
    require(std::string_view("SUV").find(name.front()) != std::string_view::npos);
    const char* const end = name.data() + name.size();
    const auto [stop, error] = std::from_chars(name.data() + 1, end, size);
    require(stop == end && error == std::errc());
    word = name.front() == 'U' ? 4 : 1;
    size = checked_mul(size, word);
  }
  return DType::custom(std::string(name), size,
                       size > 0 ? std::vector<Part>{{0, size, word}} : std::vector<Part>{});
}

/// `budget` is how many more parts the type may have. A short name can describe billions.
DType native_type(const Syntax& syntax, std::int64_t copies, std::int64_t& budget) {
  for (std::size_t i = syntax.simple.empty() ? 0 : 1; i < syntax.shapes.size(); ++i) {
    copies = std::accumulate(syntax.shapes[i].begin(), syntax.shapes[i].end(), copies, checked_mul);
  }
  require((budget -= copies) >= 0);
  std::vector<DType::Field> fields;
  fields.reserve(syntax.fields.size());
  for (const Syntax& field : syntax.fields) {
    fields.push_back({field.name, native_type(field, copies, budget), field.offset, field.title});
  }
  DType dtype = syntax.simple.empty() ? DType::record(std::move(fields), syntax.record_size)
                                      : native_simple(syntax.simple);
  for (const std::vector<std::int64_t>& shape : syntax.shapes)
    dtype = DType::subarray(dtype, shape);
  return dtype;
}

void append_name(std::string& text, const DType& dtype, bool with_titles) {
  const auto put = [&](const auto&... pieces) { (append(text, pieces), ...); };
  if (dtype.kind() == DType::Kind::Subarray) {
    append_name(text, dtype.base(), with_titles);
    for (std::size_t i = 0; i < dtype.shape().size(); ++i)
      put(i == 0 ? "[" : ", ", dtype.shape()[i]);
    put(']');
  } else if (dtype.kind() == DType::Kind::Record) {
    put('{');
    for (const DType::Field& field : dtype.fields()) {
      if (&field != dtype.fields().data()) put(", ");
      if (with_titles && field.title) {
        put('(', python_literal(*field.title), ", ", python_literal(field.name), "): ");
      } else {
        put(python_literal(field.name), ": ");
      }
      append_name(text, field.dtype, with_titles);
      put(" at ", field.offset);
    }
    put("} in ", dtype.itemsize(), " bytes");
  } else {
    put(dtype.name());
  }
}

}  // namespace

std::string composite_name(const DType& dtype, bool with_titles) {
  std::string text;
  append_name(text, dtype, with_titles);
  return text;
}

std::optional<DType> parse_composite(std::string_view name, std::int64_t itemsize,
                                     std::span<const Part> parts) {
  const bool ends_with_axes =
      name.size() > 2 && name.back() == ']' && kDigits.find(name[name.size() - 2]) != kDigits.npos;
  if (!name.starts_with('{') && !ends_with_axes) return std::nullopt;
  try {
    DType dtype = Builder(parts).build(Parser(name).whole(), 0);
    if (dtype.itemsize() != itemsize || !std::ranges::equal(dtype.parts(), parts)) {
      return std::nullopt;
    }
    return dtype;
  } catch (const std::invalid_argument&) {
    return std::nullopt;
  }
}

std::optional<DType> take_record(std::string_view& text) {
  if (!text.starts_with('{')) return std::nullopt;
  try {
    Parser parser(text);
    std::int64_t budget = std::int64_t{1} << 20;
    DType record = native_type(parser.element(0), 1, budget);
    text = parser.rest();
    return record;
  } catch (const std::invalid_argument&) {
    return std::nullopt;
  }
}

}  // namespace devferry::detail
