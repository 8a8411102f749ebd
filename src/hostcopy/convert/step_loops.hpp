#pragma once

// Builds the `NumberKernels` of the instruction set that the including file is compiled for.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "hostcopy/convert/elements.hpp"
#include "hostcopy/convert/number_kernels.hpp"
#include "layout/conversion_steps.hpp"

namespace devferry::detail::hostcopy::numbers {

template <class To, class From>
From argument_of(To (*)(From));

/// Elements may be misaligned, and their memory may have any type.
template <class Value>
struct [[gnu::packed, gnu::may_alias]] Unaligned {
  Value value;
};

/// A `StepLoop` that applies `Function` to each of the `Parts` numbers of each element.
template <auto Function, int Parts = 1>
static void each(std::byte* __restrict dst, const std::byte* __restrict src, std::int64_t count) {
  using From = decltype(argument_of(Function));
  using To = decltype(Function(From{}));
  auto* const out = reinterpret_cast<Unaligned<To>*>(dst);
  const auto* const in = reinterpret_cast<const Unaligned<From>*>(src);
  for (std::int64_t i = 0; i < count * Parts; ++i) out[i].value = Function(in[i].value);
}

template <NumberType Type>
static constexpr StepLoop small_float_decoder() {
  if constexpr (Type == NumberType::BFloat16) {
    return each<from_bfloat16>;
  } else if constexpr (Type == NumberType::Float8E8M0Fnu) {
    return each<from_e8m0>;
  } else {
    return each<from_small_float<Type>>;
  }
}

template <NumberType Type>
static constexpr StepLoop small_float_encoder() {
  if constexpr (Type == NumberType::BFloat16) {
    return each<to_bfloat16>;
  } else if constexpr (Type == NumberType::Float8E8M0Fnu) {
    return each<to_e8m0>;
  } else {
    return each<to_small_float<Type>>;
  }
}

template <NumberType To, NumberType From>
static constexpr StepLoop cast_loop() {
  using Dst = Stored<To>;
  using Src = Stored<From>;
  using Part = Stored<part_type(From)>;
  if constexpr (is_small_float(From)) {
    return small_float_decoder<From>();
  } else if constexpr (is_small_float(To)) {
    return small_float_encoder<To>();
  } else if constexpr (is_complex(From) && is_complex(To)) {
    return each<plain_cast<Stored<part_type(To)>, Part>, 2>;
  } else if constexpr (is_complex(From)) {
    return To == NumberType::Bool ? each<complex_to_bool<Part>> : each<real_part<Part>>;
  } else if constexpr (is_complex(To)) {
    return each<to_complex<Src>>;
  } else if constexpr (To == NumberType::Bool && is_integer(From)) {
    return each<to_bool<std::make_unsigned_t<Src>>>;
  } else if constexpr (To == NumberType::Bool || From == NumberType::Bool) {
    return each<to_bool<Src>>;
  } else if constexpr (is_integer(To) && is_integer(From)) {
    // Pairs share a loop wherever signs make no difference.
    using Widened = std::conditional_t<(sizeof(Dst) > sizeof(Src)), Src, std::make_unsigned_t<Src>>;
    return each<plain_cast<std::make_unsigned_t<Dst>, Widened>>;
  } else if constexpr (is_integer(To)) {
    return each<to_integer<Dst, Src>>;
  } else {
    return each<plain_cast<Dst, Src>>;
  }
}

template <std::size_t Pair>
static constexpr void add_loop(NumberKernels& kernels) {
  constexpr std::size_t kTo = Pair / kNumberTypeCount;
  constexpr std::size_t kFrom = Pair % kNumberTypeCount;
  constexpr auto kFromType = static_cast<NumberType>(kFrom);
  constexpr ConversionStep kStep = first_step(static_cast<NumberType>(kTo), kFromType);
  if constexpr (kTo == kFrom) {
    constexpr std::size_t kWordSize = traits_of(part_type(kFromType)).size;
    using Word =
        std::conditional_t<kWordSize == 2, std::uint16_t,
                           std::conditional_t<kWordSize == 4, std::uint32_t, std::uint64_t>>;
    if constexpr (kWordSize > 1) {
      kernels.reverse_bytes[kFrom] = each < reverse_bytes<Word>, is_complex(kFromType) ? 2 : 1 > ;
    }
  } else if constexpr (kStep.kind == StepKind::Cast) {
    kernels.cast[static_cast<std::size_t>(kStep.to)][kFrom] = cast_loop<kStep.to, kFromType>();
  } else if constexpr (is_integer(kFromType)) {
    kernels.odd_float32[kFrom] = each<integer_to_odd_float<Stored<kFromType>>>;
  } else {
    kernels.odd_float32[kFrom] = each<double_to_odd_float>;
  }
}

template <std::size_t... Pair>
static constexpr NumberKernels make_kernels(std::index_sequence<Pair...> /*pairs*/) {
  NumberKernels kernels{};
  // A list, because Clang limits the length of a fold expression.
  [[maybe_unused]] const auto added = {(add_loop<Pair>(kernels), 0)...};
  return kernels;
}

/// Every step, as the compiler vectorizes it. An instruction set may then replace some of them.
static constexpr NumberKernels generic_kernels() {
  return make_kernels(std::make_index_sequence<kNumberTypeCount * kNumberTypeCount>());
}

}  // namespace devferry::detail::hostcopy::numbers
