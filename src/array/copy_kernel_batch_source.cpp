#include "array/copy_kernel_batch_source.hpp"

#include <algorithm>
#include <string_view>

#include "layout/casting.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

constexpr std::int64_t kWidestWord = 16;

constexpr std::string_view kTypes = R"(
typedef struct { dv_u64 copy; dv_u32 first_word, last_word; } dv_batched_block;
typedef struct {
  dv_i64 dst_offset, src_offset;
  dv_u32 dst_memory, src_memory, word;
  int end;
  dv_loop loops[CAPACITY];
} dv_batched_copy;
)";

constexpr std::string_view kStart = R"( {
  const dv_batched_block part =
      ((DV_GLOBAL const dv_batched_block*)table)[first_block + (dv_u32)DV_BLOCK_X];
  DV_GLOBAL const dv_batched_copy* copy = (DV_GLOBAL const dv_batched_copy*)(table + part.copy);
#define a (*copy)
  const dv_u32 dst_memory = a.dst_memory, src_memory = a.src_memory;
  DV_GLOBAL dv_u8* dst = MEMORY(dst_memory);
  DV_GLOBAL const dv_u8* src = MEMORY(src_memory);
  const dv_u32 block = (dv_u32)DV_BLOCK_DIM_X, last = part.last_word, stride = block * BATCH;
  dv_u32 first = part.first_word + (dv_u32)DV_THREAD_X;
)";

}  // namespace

std::string BatchKernelForm::describe() const {
  return concat("batch over ", memories, " memories",
                conversion ? ", converting " + detail::describe(*conversion) : "");
}

std::string BatchKernelForm::source(const Dialect& dialect) const {
  std::string parameters;
  std::string choice;
  for (std::int64_t i = 0; i < memories; ++i) {
    parameters += concat(", DV_GLOBAL dv_u8* m", i);
    choice += i + 1 < memories ? concat("(i) == ", i, " ? m", i, " : ") : concat('m', i);
  }

  // One branch for each word that fits in the widest access on both sides.
  const Axis unit = CopyPlan{.conversion = conversion}.unit();
  const std::int64_t most_units = kWidestWord / std::max(unit.dst_stride, unit.src_stride);
  std::string declarations;
  std::string branches;
  for (std::int64_t units = 1; units <= most_units; units *= 2) {
    const CopyKernelForm form{.word = units * unit.dst_stride, .conversion = conversion};
    const WordSource words = word_source(form);
    declarations += words.declarations;
    branches +=
        concat("if (a.word == ", form.word, ") {", words.selection, gather_loop_source(), "}\n");
  }
  return concat(shared_source(dialect, conversion), declarations,
                define("CAPACITY", BatchedCopy::kCapacity),
                define("BATCH", BatchedBlock::kMaxWords / kCopyBlockSize), "#define MEMORY(i) (",
                choice, ")\n", kTypes,
                "DV_KERNEL void dv_copy(const dv_u32 first_block, DV_GLOBAL const dv_u8* table",
                parameters, ')', kStart, branches, '}');
}

}  // namespace devferry::detail
