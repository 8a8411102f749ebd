#include "array/copy_kernel_conversion.hpp"

#include <cstdint>
#include <string_view>

#include "layout/conversion_steps.hpp"
#include "layout/small_float.hpp"
#include "support/text.hpp"

// Each step is a block of statements that reads the bits `x` and sets the bits `y`, both unsigned.
// `pun` turns a float into its bits and back, and `parts` splits 128 bits in two. Floating-point
// arithmetic is used only where a subnormal operand or result would not matter.

namespace devferry::detail {
namespace {

using enum NumberType;

std::int64_t bits_in(NumberType type) { return 8 * std::int64_t{traits_of(type).size}; }
bool is_signed(NumberType type) { return traits_of(type).kind == NumberKind::Signed; }
std::string raw_type(NumberType type) { return concat("dv_u", bits_in(type)); }
std::string integer_type(NumberType type) {
  return concat(is_signed(type) ? "dv_i" : "dv_u", bits_in(type));
}

/// A `dv_u32` constant.
std::string u32(std::uint32_t value) { return concat(value, 'u'); }

/// Sets `target` without a branch. With `?:`, GCC would move the floating-point arithmetic before
/// it into a branch, and then fail to vectorize a `cpu` kernel's loop.
std::string choose(std::string_view target, const std::string& condition,
                   const std::string& if_true, const std::string& if_false) {
  return concat("const dv_u32 mask = 0u - (", condition, ");\n", target, " = ((", if_true,
                ") & mask) | ((", if_false, ") & ~mask);\n");
}

std::string reverse_bytes(NumberType type) {
  if (type == Float32 || type == Int32 || type == UInt32) {
    return "y = x << 24 | (x & 0xff00u) << 8 | (x >> 8 & 0xff00u) | x >> 24;";
  }
  if (bits_in(type) == 16) return "y = (dv_u16)(x << 8 | x >> 8);";
  return R"(y = (x & 0x00ff00ff00ff00ffu) << 8 | (x >> 8 & 0x00ff00ff00ff00ffu);
    y = (y & 0x0000ffff0000ffffu) << 16 | (y >> 16 & 0x0000ffff0000ffffu);
    y = y << 32 | y >> 32;)";
}

std::string from_small_float(NumberType type) {
  if (type == BFloat16) return "y = (dv_u32)x << 16;";
  if (type == Float8E8M0Fnu)
    return "y = (dv_u32)x << 23 | (((x == 0) | (x == 255)) ? 0x400000u : 0u);";
  const SmallFloat form = small_float(type);
  std::string special = concat("y |= magnitude >= ", u32(form.overflow), " ? 0x7f800000u : 0u;");
  if (form.specials != Specials::Ieee) {
    special = concat("y = ", form.specials == Specials::AllOnesNan ? "magnitude" : "x",
                     " == ", u32(form.nan), " ? 0x7fc00000u : y;");
  }
  return concat("const dv_u32 magnitude = x & ", u32(form.sign - 1), ";\n",               //
                "pun.bits = ", u32(form.smallest), "; pun.real *= (dv_f32)magnitude;\n",  //
                choose("y", "magnitude < " + u32(1U << form.mantissa_bits), "pun.bits",
                       concat("(magnitude << ", form.shift, ") + ", u32(form.rebias))),
                special,  //
                "\ny |= (x & ", u32(form.sign), ") << ", form.sign_shift, ';');
}

std::string to_small_float(NumberType type) {
  if (type == BFloat16) {
    return R"(pun.bits = x;
    y = (dv_u16)((pun.real == pun.real ? x + 0x7fffu + (x >> 16 & 1u) : x | 0x400000u) >> 16);)";
  }
  if (type == Float8E8M0Fnu) {
    return "y = (dv_u8)(x - 1u >= 0x7f800000u ? 255u : x < 0x600000u ? 0u : (x + 0x400000u) >> "
           "23);";
  }
  const SmallFloat form = small_float(type);
  std::string text =
      concat("const dv_u32 magnitude = x & 0x7fffffffu;\n",                             //
             "pun.bits = ", u32(form.rounder), "; const dv_f32 rounder = pun.real;\n",  //
             "pun.bits = magnitude; pun.real += rounder;\n",                            //
             "dv_u32 result = (magnitude + ", u32(form.below_half - form.rebias), " + (x >> ",
             form.shift, " & 1u)) >> ", form.shift, ";\n",  //
             choose("result", "magnitude < " + u32(form.smallest_normal),
                    "pun.bits - " + u32(form.rounder), "result"),  //
             "result = result < ", u32(form.overflow), " ? result : ", u32(form.overflow), ";\n");
  if (form.specials == Specials::Ieee) {
    text += concat("result = magnitude > 0x7f800000u ? ", u32(form.nan), " : result;\n");
  }
  return concat(text, "y = (", raw_type(type), ")(",
                form.specials == Specials::NegativeZeroNan ? "result == 0u ? 0u : " : "",
                "result | (x >> ", form.sign_shift, " & ", u32(form.sign), "));");
}

// Converting a subnormal's mantissa from an integer normalizes it.
constexpr std::string_view kFloat32ToFloat64 = R"(const dv_u32 magnitude = x & 0x7fffffffu;
    pun.real = (dv_f32)magnitude;
    const dv_u32 normal = magnitude < 0x800000u ? pun.bits : magnitude;
    dv_u32 rebias = magnitude < 0x800000u ? 747u << 20 : 896u << 20;
    rebias = magnitude >= 0x7f800000u ? 1792u << 20 : magnitude == 0u ? 0u : rebias;
    y = (dv_u64)(((normal >> 3) + rebias) | (x & 0x80000000u)) << 32 | normal << 29;)";

/// The significand is cut to 30 bits, of which the last says whether any later one was set.
std::string float64_to_float32(bool to_odd) {
  return concat(R"(const dv_u32 high = (dv_u32)(x >> 32) & 0x7fffffffu, low = (dv_u32)x;
    const dv_i32 exponent = (dv_i32)(high >> 20) - 897;
    const dv_u32 significand = (high >> 20 != 0u ? 0x20000000u : 0u) | (high << 9 & 0x1fffffffu) |
                               low >> 23 | (low << 9 != 0u ? 1u : 0u);
    const dv_u32 shift = (dv_u32)(exponent >= 0 ? 6 : exponent > -25 ? 6 - exponent : 31);
    const dv_u32 kept = significand >> shift;
    y = (exponent > 0 ? (dv_u32)exponent << 23 : 0u) + )",
                to_odd ? "(kept | (kept << shift != significand ? 1u : 0u));"
                       : "((significand + (1u << (shift - 1u)) - 1u + (kept & 1u)) >> shift);",
                R"(
    y = exponent < 254 ? y : (high | (low != 0u ? 1u : 0u)) > 0x7ff00000u ? 0x7fc00000u : 0x7f800000u;
    y |= (dv_u32)(x >> 32) & 0x80000000u;)");
}

std::string integer_to_float32(NumberType from, bool to_odd) {
  std::string text = concat(raw_type(from), " kept = x;\n");
  if (to_odd) {
    text += concat(raw_type(from), " dropped = (",
                   is_signed(from) ? concat('(', integer_type(from), ")x < 0 ? ~x : x") : "x",
                   ") >> 24;\n");
    for (std::int64_t shift = 1; shift < bits_in(from) - 24; shift *= 2) {
      text += concat("dropped |= dropped >> ", shift, ";\n");
    }
    text += "kept = (x | ((x & dropped) + dropped)) & ~dropped;\n";
  }
  return concat(text, "pun.real = (dv_f32)(", integer_type(from), ")kept; y = pun.bits;");
}

/// The exponent of the nearest float gives the position of the top bit, or one more than that.
std::string integer_to_float64(NumberType from) {
  return concat("const dv_u64 wide = (dv_u64)(", integer_type(from),
                ")x, negative = ", is_signed(from) ? "wide >> 63" : "0u", R"(;
    const dv_u64 magnitude = negative != 0u ? 0u - wide : wide;
    pun.real = (dv_f32)(magnitude | 1u);
    dv_u32 top = (pun.bits >> 23) - 127u;
    top = top < 63u ? top : 63u;
    top -= (magnitude | 1u) >> top == 0u ? 1u : 0u;
    const dv_u64 significand = magnitude << (63u - top), kept = significand >> 11;
    y = ((dv_u64)(top + 1022u) << 52) + kept + (((significand & 0x7ffu) + 0x3ffu + (kept & 1u)) >> 11);
    y = magnitude == 0u ? 0u : y | negative << 63;)");
}

/// Declares `lowest` and `highest`, the bits of an integer type's limits.
std::string integer_limits(NumberType type) {
  const std::string raw = raw_type(type);
  return concat("const ", raw, " lowest = (", raw, ")((dv_u64)", is_signed(type) ? 1 : 0, " << ",
                bits_in(type) - 1, "), highest = (", raw, ")~lowest;\n");
}

std::string float32_to_integer(NumberType to) {
  const std::string integer = integer_type(to);
  return concat(integer_limits(to), "pun.bits = x;\n",  //
                "const dv_f32 low = (dv_f32)(", integer, ")lowest, high = (dv_f32)highest;\n",
                "y = (", raw_type(to), ")(", integer,
                R"()(((pun.real > low) & (pun.real < high)) ? pun.real : 0.0f);
    y = pun.real >= high ? highest : pun.real <= low ? lowest : y;)");
}

std::string float64_to_integer(NumberType to) {
  return concat(integer_limits(to), R"(const dv_i32 exponent = (dv_i32)(x >> 52 & 0x7ffu) - 1023;
    const dv_u64 whole = (x << 11 | (dv_u64)1 << 63) >> ((63 - exponent) & 63);
    y = ()",
                raw_type(to), ")(x >> 63 == 0u ? whole : ", is_signed(to) ? "0u - whole" : "0u",
                ");\n", "y = exponent < ", bits_in(to) - (is_signed(to) ? 1 : 0),
                R"( ? y : x >> 63 == 0u ? highest : lowest;
    y = ((exponent < 0) | (x << 1 > (dv_u64)0x7ff << 53)) ? 0u : y;)");
}

/// These pairs need no rounding, and move so few bytes that a GPU has little time for arithmetic.
bool is_byte_to_half(NumberType to, NumberType from) {
  return (from == Int8 || from == UInt8) && (to == Float16 || to == BFloat16);
}

std::string byte_to_half(NumberType to, NumberType from) {
  const std::string decode = concat("pun.real = (dv_f32)(", integer_type(from), ")x;\n");
  if (to == BFloat16) return decode + "y = (dv_u16)(pun.bits >> 16);";
  const SmallFloat form = small_float(to);
  return concat(decode, "y = (dv_u16)(x == 0u ? 0u : (pun.bits - ", u32(form.rebias), ") >> ",
                form.shift, is_signed(from) ? " | (x & 0x80u) << 8);" : ");");
}

/// A step between types that are not complex.
std::string real_step(StepKind kind, NumberType to, NumberType from) {
  if (kind == StepKind::ReverseBytes) return reverse_bytes(from);
  const bool to_odd = kind == StepKind::OddFloat32;
  if (to == Bool && !is_integer(from)) return "y = x << 1 != 0u ? 1 : 0;";
  if (to == Bool || from == Bool) return "y = x != 0u ? 1 : 0;";
  if (is_byte_to_half(to, from)) return byte_to_half(to, from);
  if (is_small_float(from)) return from_small_float(from);
  if (is_small_float(to)) return to_small_float(to);
  if (from == Float32)
    return to == Float64 ? std::string(kFloat32ToFloat64) : float32_to_integer(to);
  if (from == Float64) return to == Float32 ? float64_to_float32(to_odd) : float64_to_integer(to);
  if (to == Float32) return integer_to_float32(from, to_odd);
  if (to == Float64) return integer_to_float64(from);
  return concat("y = (", raw_type(to), ")(", integer_type(from), ")x;");
}

/// Builds the body of `dv_convert`, which keeps each intermediate value in a variable of its own.
class Body {
 public:
  explicit Body(NumberType type) {
    if (type == Complex128) {
      text_ = "parts.whole = value;\n";
      real_ = "parts.part[0]";
      imag_ = "parts.part[1]";
    } else if (type == Complex64) {
      real_ = "(dv_u32)value";
      imag_ = "(dv_u32)(value >> 32)";
    }
  }

  void add(const ConversionStep& step) {
    const NumberType to = part_type(step.to);
    const NumberType from = part_type(step.from);
    if (step.kind == StepKind::Cast && to == from) {
      imag_ = "0u";  // A real number became complex, or a complex one real.
      return;
    }
    real_ = apply(step.kind, to, from, real_);
    if (!is_complex(step.from)) return;
    imag_ = apply(step.kind, to, from, imag_);
    if (to == Bool) real_ = concat(real_, " | ", imag_);
  }

  std::string finish(NumberType type, const std::string& item_type) const {
    if (type == Complex128) {
      return concat(text_, "parts.part[0] = ", real_, "; parts.part[1] = ", imag_,
                    ";\nreturn parts.whole;\n");
    }
    if (type == Complex64)
      return concat(text_, "return (dv_u64)", imag_, " << 32 | ", real_, ";\n");
    return concat(text_, "return (", item_type, ")(", real_, ");\n");
  }

 private:
  /// Returns the name of the result.
  std::string apply(StepKind kind, NumberType to, NumberType from, const std::string& operand) {
    std::string result = concat('v', ++variables_);
    text_ +=
        concat(raw_type(to), ' ', result, ";\n{\nconst ", raw_type(from), " x = ", operand, "; ",
               raw_type(to), " y;\n", real_step(kind, to, from), '\n', result, " = y;\n}\n");
    return result;
  }

  std::string text_;
  std::string real_ = "value";
  std::string imag_;
  int variables_ = 0;
};

Body body_of(const Conversion& conversion) {
  Body body(conversion.src.type);
  const auto has_cast_from = [&](NumberType from) {
    return is_byte_to_half(conversion.dst.type, from);
  };
  for_each_step(conversion, has_cast_from, [&](const ConversionStep& step) { body.add(step); });
  return body;
}

}  // namespace

std::string conversion_source(const Conversion& conversion) {
  return concat(R"(
DV_FUNCTION dst_item dv_convert(src_item value) {
union { dv_u32 bits; dv_f32 real; } pun;
union { dv_u128 whole; dv_u64 part[2]; } parts;
(void)pun; (void)parts;
)",
                body_of(conversion).finish(conversion.dst.type, "dst_item"), "}\n");
}

std::string conversion_function(const std::string& name, NumberType to, NumberType from) {
  const Conversion conversion{{to, traits_of(to).size, false}, {from, traits_of(from).size, false}};
  return concat("DV_FUNCTION ", raw_type(to), ' ', name, '(', raw_type(from), " value) {\n",
                "union { dv_u32 bits; dv_f32 real; } pun;\n(void)pun;\n",
                body_of(conversion).finish(to, raw_type(to)), "}\n");
}

}  // namespace devferry::detail
