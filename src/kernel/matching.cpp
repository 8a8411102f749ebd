#include "kernel/matching.hpp"

#include <cmath>
#include <complex>
#include <cstring>
#include <limits>
#include <string_view>
#include <utility>

#include "hostcopy/convert/converter.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

using Number = Kernel::Argument::Number;

/// The cost of a number that is out of range for its parameter, which exceeds the cost of all other
/// conversions. Such a signature is still chosen if no other fits, so that the launch can report
/// which argument is out of range.
constexpr int kOutOfRangeCost = 1 << 16;

std::int64_t part_size(const Parameter& parameter) {
  return parameter.dtype.itemsize() / (parameter.letter == 'c' ? 2 : 1);
}

bool is_integer_or_bool(char letter) { return letter == 'b' || letter == 'i' || letter == 'u'; }

/// The largest finite value of a floating-point or complex parameter.
double largest_value(const Parameter& parameter) {
  if (is_half(parameter)) return parameter.letter == 'E' ? 0x1.fep127 : 65504;
  return part_size(parameter) == sizeof(float) ? std::numeric_limits<float>::max()
                                               : std::numeric_limits<double>::max();
}

Order natural_order(const Layout& layout) {
  if (layout.rank() == 0) return Order::Keep;
  if (layout.is_contiguous(Order::C)) return Order::C;
  return layout.is_contiguous(Order::Fortran) ? Order::Fortran : Order::Keep;
}

std::optional<int> conversion_cost(const Parameter& parameter, const Array& array) {
  if (parameter.form == Parameter::Form::Number || !array.dtype().matches(parameter.dtype)) {
    return std::nullopt;
  }
  if (parameter.form == Parameter::Form::Pointer) return 0;
  const Layout& layout = array.layout();
  if (layout.rank() != parameter.rank) return std::nullopt;
  if (natural_order(layout) == parameter.order) return 0;
  if (parameter.order == Order::Keep || layout.is_contiguous(parameter.order)) return 1;
  return std::nullopt;
}

bool fits(const Number& number, const Parameter& parameter) {
  const std::int64_t value_bits = (8 * parameter.dtype.itemsize()) - (parameter.letter == 'i');
  const auto below_limit = [&](std::uint64_t size) {
    return value_bits == 64 || size >> value_bits == 0;
  };
  const auto* signed_value = std::get_if<std::int64_t>(&number.value);
  if (signed_value == nullptr) return below_limit(std::get<std::uint64_t>(number.value));
  if (*signed_value >= 0) return below_limit(*signed_value);
  return parameter.letter == 'i' && below_limit(~*signed_value);
}

/// Converts straight to `Real`, so that an integer is rounded only once.
template <class Real>
std::complex<Real> as_complex(const Number& number) {
  if (const auto* value = std::get_if<std::int64_t>(&number.value))
    return static_cast<Real>(*value);
  if (const auto* value = std::get_if<std::uint64_t>(&number.value)) {
    return static_cast<Real>(*value);
  }
  return std::complex<Real>(std::get<std::complex<double>>(number.value));
}

bool is_in_range(const Number& number, const Parameter& parameter) {
  if (is_integer_or_bool(parameter.letter)) return fits(number, parameter);
  const std::complex<double> value = as_complex<double>(number);
  const auto overflows = [&](double part) {
    return std::isfinite(part) && std::abs(part) > largest_value(parameter);
  };
  return !overflows(value.real()) && !overflows(value.imag());
}

std::optional<int> conversion_cost(const Parameter& parameter, const Number& number) {
  if (parameter.form != Parameter::Form::Number) return std::nullopt;
  const auto level = [](char letter) {
    return letter == 'b' ? 0 : is_integer_or_bool(letter) ? 1 : letter == 'c' ? 3 : 2;
  };
  const int rise = level(parameter.letter) - level(number.letter);
  if (rise < 0) return std::nullopt;
  const std::int64_t growth = parameter.dtype.itemsize() - number.itemsize;
  if (parameter.letter == number.letter && growth == 0) return 0;
  return (4 * rise) + (growth < 0 ? 3 : 2) + (is_in_range(number, parameter) ? 0 : kOutOfRangeCost);
}

/// Rounds once, as a converting copy does.
void write_half(std::byte* bits, const Number& number, const Parameter& parameter) {
  using enum NumberType;
  constexpr std::array kSources = {Int64, UInt64, Float64};  // In the order of `Number::value`.
  const Conversion conversion{{parameter.letter == 'E' ? BFloat16 : Float16, 2, false},
                              {kSources.at(number.value.index()), 8, false}};
  const hostcopy::Converter converter(conversion, hostcopy::kPortableKernels);
  std::visit(
      [&](const auto& value) {
        converter.convert(bits, reinterpret_cast<const std::byte*>(&value), 1);
      },
      number.value);
}

}  // namespace

std::optional<int> conversion_cost(const Signature& signature, Arguments arguments) {
  if (signature.parameters.size() != arguments.size()) return std::nullopt;
  int total = 0;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Parameter& parameter = signature.parameters[i];
    const Array* array = arguments[i].array();
    const std::optional<int> cost = array != nullptr
                                        ? conversion_cost(parameter, *array)
                                        : conversion_cost(parameter, *arguments[i].number());
    if (!cost) return std::nullopt;
    total += *cost;
  }
  return total;
}

std::string signature_of(Arguments arguments, std::string_view nesting) {
  Signature signature{.nesting = std::string(nesting)};
  for (const Kernel::Argument& argument : arguments) {
    if (const Array* array = argument.array()) {
      signature.parameters.push_back({.dtype = array->dtype(),
                                      .form = Parameter::Form::Array,
                                      .rank = array->layout().rank(),
                                      .order = natural_order(array->layout())});
    } else {
      const Number& number = *argument.number();
      signature.parameters.push_back({DType(number_name(number.letter, number.itemsize))});
    }
  }
  return to_string(signature);
}

std::optional<std::array<std::byte, 16>> encode_number(const Number& number,
                                                       const Parameter& parameter) {
  // The host is little-endian, so a narrower integer is a prefix of the wider value's bytes.
  // Likewise, a real number is a prefix of the complex value.
  std::array<std::byte, 16> bytes{};
  const auto write = [&](const auto& value) { std::memcpy(bytes.data(), &value, sizeof value); };
  if (is_integer_or_bool(parameter.letter)) {
    if (!fits(number, parameter)) return std::nullopt;
    std::visit(write, number.value);
  } else if (is_half(parameter)) {
    write_half(bytes.data(), number, parameter);
  } else if (part_size(parameter) == sizeof(float)) {
    write(as_complex<float>(number));
  } else {
    write(as_complex<double>(number));
  }
  return bytes;
}

}  // namespace devferry::detail
