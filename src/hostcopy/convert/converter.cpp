#include "hostcopy/convert/converter.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <bit>
#include <string_view>

#include "hostcopy/convert/float_mode.hpp"

namespace devferry::detail::hostcopy {
namespace {

/// Values pass from one step to the next in blocks of this many, which stay in the first-level
/// cache. It makes whole cache lines of any type.
constexpr std::int64_t kBlockElements = 256;
constexpr std::int64_t kMaxElementBytes = 16;

constexpr std::int64_t kPrefetchBytes = 4096;

struct alignas(kLineBytes) Block {
  std::array<std::byte, kBlockElements * kMaxElementBytes> bytes;
};

const NumberKernels& number_kernels_like([[maybe_unused]] const Kernels& kernels) {
#ifdef __x86_64__
  // Every processor with AVX2 has F16C, but a virtual machine may hide it.
  static const bool has_f16c = [] {
    std::array<unsigned, 4> words{};
    return __get_cpuid(1, words.data(), &words[1], &words[2], &words[3]) != 0 &&
           (words[2] & bit_F16C) != 0;
  }();
  const std::string_view name = kernels.name;
  if (name == "avx512" && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return kAvx512NumberKernels;
  }
  if (name.starts_with("avx") && has_f16c) return kAvx2NumberKernels;
#endif
  return kBaselineNumberKernels;
}

StepLoop loop_for(const ConversionStep& step, const NumberKernels& kernels) {
  const auto from = static_cast<std::size_t>(step.from);
  if (step.kind == StepKind::Cast) return kernels.cast[static_cast<std::size_t>(step.to)][from];
  return step.kind == StepKind::OddFloat32 ? kernels.odd_float32[from]
                                           : kernels.reverse_bytes[from];
}

/// Whether the step may use floating-point arithmetic, which can round, meet a subnormal or trap.
bool depends_on_float_mode(const ConversionStep& step) {
  return step.kind != StepKind::ReverseBytes && !(is_integer(step.from) && is_integer(step.to));
}

}  // namespace

Converter::Converter(const Conversion& conversion, const Kernels& kernels)
    : kernels_(&number_kernels_like(kernels)),
      dst_size_(conversion.dst.size),
      src_size_(conversion.src.size) {
  const auto to = static_cast<std::size_t>(conversion.dst.type);
  const auto has_cast_from = [&](NumberType from) {
    return kernels_->cast[to][static_cast<std::size_t>(from)] != nullptr;
  };
  for_each_step(conversion, has_cast_from, [&](const ConversionStep& step) {
    depends_on_float_mode_ = depends_on_float_mode_ || depends_on_float_mode(step);
    steps_[step_count_++] = loop_for(step, *kernels_);
  });
  if (step_count_ == 1) {
    streaming_cast_ = kernels_->stream[to][static_cast<std::size_t>(conversion.src.type)];
  }
}

void Converter::convert_block(std::byte* dst, const std::byte* src, std::int64_t count) const {
  std::array<Block, 2> between;
  for (std::size_t i = 0; i + 1 < step_count_; ++i) {
    std::byte* const next = between[i % 2].bytes.data();
    steps_[i](next, src, count);
    src = next;
  }
  steps_[step_count_ - 1](dst, src, count);
}

void Converter::convert(std::byte* dst, const std::byte* src, std::int64_t count) const {
  const DefaultFloatMode mode(depends_on_float_mode_);
  if (step_count_ == 1) {
    steps_[0](dst, src, count);
    return;
  }
  for (std::int64_t done = 0; done < count; done += kBlockElements) {
    convert_block(dst + (done * dst_size_), src + (done * src_size_),
                  std::min(kBlockElements, count - done));
  }
}

void Converter::stream(std::byte* dst, const std::byte* src, std::int64_t count) const {
  const auto to_line =
      static_cast<std::int64_t>(-reinterpret_cast<std::uintptr_t>(dst) % kLineBytes);
  if (kernels_->stream_lines == nullptr || (to_line & (dst_size_ - 1)) != 0) {
    convert(dst, src, count);
    return;
  }
  const int shift = std::countr_zero(static_cast<std::uint64_t>(dst_size_));
  const std::int64_t head = std::min(to_line >> shift, count);
  const std::int64_t end = count - ((count - head) * dst_size_ % kLineBytes >> shift);
  const DefaultFloatMode mode(depends_on_float_mode_);
  if (head > 0) convert_block(dst, src, head);
  stream_lines(dst + (head * dst_size_), src + (head * src_size_), end - head);
  if (end < count) convert_block(dst + (end * dst_size_), src + (end * src_size_), count - end);
}

void Converter::stream_lines(std::byte* dst, const std::byte* src, std::int64_t count) const {
  if (streaming_cast_ != nullptr) {
    streaming_cast_(dst, src, count);
    return;
  }
  Block lines;
  for (std::int64_t done = 0; done < count; done += kBlockElements) {
    const std::int64_t part = std::min(kBlockElements, count - done);
    const std::int64_t ahead = (done * src_size_) + kPrefetchBytes;
    const std::int64_t ahead_end = std::min(ahead + (part * src_size_), count * src_size_);
    for (std::int64_t at = ahead; at < ahead_end; at += kLineBytes) __builtin_prefetch(src + at);
    convert_block(lines.bytes.data(), src + (done * src_size_), part);
    kernels_->stream_lines(dst + (done * dst_size_), lines.bytes.data(), part * dst_size_);
  }
}

}  // namespace devferry::detail::hostcopy
