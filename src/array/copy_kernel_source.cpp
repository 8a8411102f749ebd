#include "array/copy_kernel_source.hpp"

#include <algorithm>
#include <bit>
#include <string_view>
#include <tuple>
#include <utility>

#include "array/copy_kernel_conversion.hpp"
#include "array/copy_kernel_realigning.hpp"
#include "layout/casting.hpp"
#include "runtime/dialect.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

constexpr std::string_view kShared = R"(
typedef struct { dv_i64 dst, src; dv_u32 extent, multiplier, shift, padding; } dv_loop;

#define QUOTIENT(index, loop) \
  (((dv_u32)(((dv_u64)(index) * (loop).multiplier) >> 32) + (index)) >> (loop).shift)
/* Takes the index of loop `k` off `rest`, and adds its offsets. */
#define STEP(k, index, rest, to, from) { \
    const dv_u32 quotient = QUOTIENT(rest, a.loops[k]); \
    index = (rest) - quotient * a.loops[k].extent; \
    rest = quotient; \
    to += index * a.loops[k].dst; \
    from += index * a.loops[k].src; \
  }
#define STEPS(begin, end, rest, to, from) \
  _Pragma("unroll 1") for (int k = begin; k < (end); ++k) { dv_u32 index; STEP(k, index, rest, to, from) }
#define EACH_THREAD(t) for (dv_u32 t = (dv_u32)DV_THREAD_X; t < THREADS; t += (dv_u32)DV_BLOCK_DIM_X)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define AT_MOST(value, limit) ((value) < (limit) ? (value) : (limit))

/* These use the types `word` and `src_word`, and `CONVERTED`, which turns one into the other. */
#define STORE(offset) *(DV_GLOBAL word*)(dst + (offset))
#define LOAD(offset) CONVERTED(*(DV_GLOBAL const src_word*)(src + (offset)))
#define SRC_WORD ((dv_u32)sizeof(src_word))
#define DEFINE_CONVERTED(name, word, src_word, count) \
  DV_FUNCTION word name(src_word loaded) { \
    union { src_word whole; src_item numbers[count]; } in; \
    union { word whole; dst_item numbers[count]; } out; \
    in.whole = loaded; \
    UNROLLED(i, count) out.numbers[i] = dv_convert(in.numbers[i]); \
    return out.whole; \
  }
)";

constexpr std::string_view kCommon = R"(
typedef struct {
  dv_i64 dst_offset, src_offset, dst_step, src_step, src_begin, src_end;
  dv_u32 x_count, y_count;
  int x_end, y_end, end, row_bytes;
  dv_loop loops[CAPACITY];
  dv_loop period;
  dv_u32 pattern[PATTERN_QUADS];
} dv_loops;
typedef union { word whole; item items[ITEMS]; } dv_items;
typedef union { word whole; item items[ITEMS]; dv_u32 quads[(WORD + 3) / 4]; } dv_quads;

#define MISALIGNMENT(pointer) (ITEMS > 1 ? (dv_u32)(size_t)(pointer) % WORD : 0)
/* The four bytes that start `bytes % 4` bytes into `low`. */
#define FUNNEL(low, high, bytes) (dv_u32)(((dv_u64)(high) << 32 | (low)) >> ((bytes) * 8 & 31))

/* Stores the aligned word that starts `begin` bytes into a row, or its items in that row. */
#define STORE_IN_ROW(row, begin, value) \
  if (ITEMS == 1 || ((begin) >= 0 && (begin) <= a.row_bytes - WORD)) { \
    STORE((row) + (begin)) = value.whole; \
  } else { \
    const dv_u32 in_row = \
        (1u << AT_MOST(a.row_bytes - (begin), WORD)) - (1u << -AT_MOST(begin, 0)); \
    UNROLLED(i, ITEMS) if (in_row >> i * ITEM & 1) { \
      ((DV_GLOBAL item*)(dst + (row) + (begin)))[i] = value.items[i]; \
    } \
  }

DV_KERNEL void dv_copy(DV_GLOBAL dv_u8* dst, DV_GLOBAL const dv_u8* src, const dv_loops a) )";

// A thread past the end reloads the last word instead of branching, because branch-free loads can
// overlap each other. When launched with a single thread, the kernel stores in loop order.
constexpr std::string_view kGatherStart = R"({
  const dv_u32 block = (dv_u32)DV_BLOCK_DIM_X, last = a.x_count - 1;
  const dv_u32 stride = (dv_u32)DV_GRID_DIM_X * block * BATCH;
  dv_u32 first = (dv_u32)DV_BLOCK_X * block * BATCH + (dv_u32)DV_THREAD_X;)";

constexpr std::string_view kGatherLoop = R"(
  for (; first <= last; first += stride) {
    dv_u32 rest[BATCH];
    dv_i64 to[BATCH], from[BATCH];
    word words[BATCH];
    UNROLLED(j, BATCH) {
      rest[j] = AT_MOST(first + j * block, last);
      to[j] = a.dst_offset;
      from[j] = a.src_offset;
    }
    _Pragma("unroll 1") for (int k = 0; k < a.end - 1; ++k) {
      UNROLLED(j, BATCH) { dv_u32 index; STEP(k, index, rest[j], to[j], from[j]) }
    }
    const dv_i64 outer_dst = a.loops[a.end - 1].dst, outer_src = a.loops[a.end - 1].src;
    UNROLLED(j, BATCH) words[j] = LOAD(from[j] + rest[j] * outer_src);
    UNROLLED(j, BATCH) if (first + j * block <= last) STORE(to[j] + rest[j] * outer_dst) = words[j];
  }
)";

// Each side of a tile may span several axes, so a block first builds a table of the offsets of its
// rows and columns. Entries past the end repeat the last offset. The first two block loops iterate
// over tiles.
constexpr std::string_view kTiled = R"({
  DV_SHARED word tile[ITEMS][TILE_X * PITCH];
  DV_SHARED dv_i64 dst_at[TILE_X + TILE_Y], src_at[TILE_X + TILE_Y];
  dv_u32 block = (dv_u32)DV_BLOCK_X, first_x, first_y;
  dv_i64 to = a.dst_offset, from = a.src_offset;
  STEP(a.y_end, first_x, block, to, from)
  STEP(a.y_end + 1, first_y, block, to, from)
  STEPS(a.y_end + 2, a.end, block, to, from)
  first_x *= TILE_X;
  first_y *= TILE_Y;

  for (dv_u32 i = (dv_u32)DV_THREAD_X; i < TILE_X + TILE_Y; i += (dv_u32)DV_BLOCK_DIM_X) {
    dv_i64 dst_part = 0, src_part = 0;
    if (i < TILE_X) {
      dv_u32 rest = AT_MOST(first_x + i, a.x_count - 1);
      STEPS(0, a.x_end, rest, dst_part, src_part)
    } else {
      dv_u32 rest = AT_MOST(first_y + i - TILE_X, a.y_count - 1);
      STEPS(a.x_end, a.y_end, rest, dst_part, src_part)
    }
    dst_at[i] = dst_part;
    src_at[i] = src_part;
  }
  DV_BARRIER();

  EACH_THREAD(t) {
    dv_items rows[BATCH][ITEMS];
    UNROLLED(j, BATCH) {
      const dv_u32 x = t / TILE_Y + j * (THREADS / TILE_Y), y = t % TILE_Y;
      const dv_i64 at = from + src_at[TILE_X + y] + src_at[x];
      UNROLLED(r, ITEMS) rows[j][r].whole = LOAD(at + r * a.src_step);
    }
    UNROLLED(j, BATCH) {
      const dv_u32 x = t / TILE_Y + j * (THREADS / TILE_Y), y = t % TILE_Y;
      UNROLLED(c, ITEMS) {
        dv_items column;
        UNROLLED(r, ITEMS) column.items[r] = rows[j][r].items[c];
        tile[c][x * PITCH + y] = column.whole;
      }
    }
  }
  DV_BARRIER();

  EACH_THREAD(t) {
    UNROLLED(j, BATCH) {
      const dv_u32 x = t % TILE_X, y = t / TILE_X + j * (THREADS / TILE_X);
      if (first_x + x < a.x_count && first_y + y < a.y_count) {
        const dv_i64 at = to + dst_at[x] + dst_at[TILE_X + y];
        UNROLLED(c, ITEMS) STORE(at + c * a.dst_step) = tile[c][x * PITCH + y];
      }
    }
  }
})";

// Each thread shuffles one word of each plane in registers. The pixels pass through shared memory,
// so that neighbouring threads access neighbouring words. The first loop iterates over the
// block-sized chunks of a plane.
constexpr std::string_view kPlanesStart = R"({
  DV_SHARED word run[THREADS * CHANNELS];
  dv_u32 block = (dv_u32)DV_BLOCK_X, stretch;
  dv_i64 to = a.dst_offset, from = a.src_offset;
  STEP(0, stretch, block, to, from)
  STEPS(1, a.end, block, to, from)
  const dv_u32 count = AT_MOST(a.x_count - stretch * THREADS, THREADS);
  dv_items planes[CHANNELS], pixels[CHANNELS];
#define PIXEL(c, i) pixels[((i) * CHANNELS + (c)) / ITEMS].items[((i) * CHANNELS + (c)) % ITEMS]
)";

constexpr std::string_view kInterleave = R"(
  EACH_THREAD(t) if (t < count) {
    UNROLLED(c, CHANNELS) planes[c].whole = LOAD(from + t * SRC_WORD + c * a.src_step);
    UNROLLED(c, CHANNELS) UNROLLED(i, ITEMS) PIXEL(c, i) = planes[c].items[i];
    UNROLLED(c, CHANNELS) run[t * CHANNELS + c] = pixels[c].whole;
  }
  DV_BARRIER();
  EACH_THREAD(t) UNROLLED(c, CHANNELS) {
    const dv_u32 i = t + c * THREADS;
    if (i < count * CHANNELS) STORE(to + i * WORD) = run[i];
  }
})";

constexpr std::string_view kDeinterleave = R"(
  EACH_THREAD(t) {
    UNROLLED(c, CHANNELS) {
      pixels[c].whole = LOAD(from + AT_MOST(t + c * THREADS, count * CHANNELS - 1) * SRC_WORD);
    }
    UNROLLED(c, CHANNELS) run[t + c * THREADS] = pixels[c].whole;
  }
  DV_BARRIER();
  EACH_THREAD(t) if (t < count) {
    UNROLLED(c, CHANNELS) pixels[c].whole = run[t * CHANNELS + c];
    UNROLLED(c, CHANNELS) UNROLLED(i, ITEMS) planes[c].items[i] = PIXEL(c, i);
    UNROLLED(c, CHANNELS) STORE(to + t * WORD + c * a.dst_step) = planes[c].whole;
  }
})";

// The first loop iterates over the aligned words that a row may touch. A single thread stores in
// loop order.
constexpr std::string_view kFill = R"({
  const dv_u32 block = (dv_u32)DV_BLOCK_DIM_X;
  for (dv_u32 first = (dv_u32)DV_BLOCK_X * block * BATCH + (dv_u32)DV_THREAD_X; first < a.x_count;
       first += (dv_u32)DV_GRID_DIM_X * block * BATCH) {
    UNROLLED(j, BATCH) if (first + j * block < a.x_count) {
      dv_u32 rest = first + j * block, slot;
      dv_i64 to = a.dst_offset, unused = 0;
      STEP(0, slot, rest, to, unused)
      STEPS(1, a.end, rest, to, unused)
      const int begin = (int)(slot * WORD - MISALIGNMENT(dst + to));

      const dv_u32 position = begin + WORD * a.period.extent;
      const dv_u32 phase = position - QUOTIENT(position, a.period) * a.period.extent;
      dv_quads value;
      UNROLLED(q, (WORD + 3) / 4) {
        value.quads[q] = FUNNEL(a.pattern[phase / 4 + q], a.pattern[phase / 4 + q + 1], phase);
      }
      if (begin < a.row_bytes) { STORE_IN_ROW(to, begin, value) }
    }
  }
})";

/// Pads a tile's rows, so that the threads which read a column use different banks.
std::int64_t tile_pitch(const CopyKernelForm& form) {
  constexpr std::int64_t kBytesOfAllBanks = 128;
  if (form.tile_y == 1) return 1;
  return form.tile_y + ceil_div(kBytesOfAllBanks, form.word * form.tile_x);
}

/// Such as "3-byte pixels, realigned to 16-byte words (alignment 1, bytes 2 1 0)".
std::string describe_pixels(const CopyKernelForm& form) {
  const PixelMap& pixel = form.pixel;
  std::string text = concat(pixel.size, "-byte pixels, realigned to ", form.word,
                            "-byte words (alignment ", form.item);
  if (pixel.stride != pixel.size) text += concat(", stride ", pixel.stride);
  std::string order;
  bool is_permuted = false;
  for (std::int64_t i = 0; i < pixel.size / pixel.src_planes; ++i) {
    order += concat(' ', std::int64_t{pixel.order[i]});
    is_permuted = is_permuted || std::cmp_not_equal(pixel.order[i], i);
  }
  if (is_permuted) text += ", bytes" + order;
  if (pixel.src_planes > 1) text += concat(", from ", pixel.src_planes, " planes");
  if (pixel.dst_planes > 1) text += concat(", to ", pixel.dst_planes, " planes");
  return text + ')';
}

/// The type of a word. A structure of bytes may lie at any address.
std::string word_type(std::int64_t bytes, bool is_misaligned) {
  return is_misaligned ? concat("struct { dv_u8 bytes[", bytes, "]; }") : concat("dv_u", 8 * bytes);
}

std::string describe_layout(const CopyKernelForm& form) {
  using Method = CopyKernelForm::Method;
  const auto [method, item, word] = std::tuple(form.method, form.item, form.word);
  if (method == Method::RealignedRows) return "rows of " + describe_pixels(form);
  if (method == Method::RealignedTiles) return "tiled transpose of " + describe_pixels(form);
  const std::string words = concat(form.is_misaligned ? "misaligned " : "", word, "-byte words");
  if (method == Method::Gather) return "gather/scatter of " + words;
  const std::string units = word == item ? words : concat(item, "-byte items in ", words);
  if (method == Method::Fill) return "fill with " + units;
  if (method == Method::Tiled) {
    return concat("tiled transpose of ", units, ", ", form.tile_x * word / item, " x ",
                  form.tile_y * word / item, " a tile");
  }
  return concat(method == Method::Interleave ? "interleaving " : "deinterleaving ", form.channels,
                " channels of ", units);
}

}  // namespace

// Granlund and Montgomery's division by an invariant integer.
CopyLoop to_loop(const Axis& axis) {
  const auto extent = static_cast<std::uint64_t>(axis.extent);
  const auto shift = static_cast<std::uint32_t>(std::bit_width(extent - 1));
  const std::uint64_t multiplier = ((((std::uint64_t{1} << shift) - extent) << 32) / extent) + 1;
  return {axis.dst_stride, axis.src_stride, static_cast<std::uint32_t>(extent),
          static_cast<std::uint32_t>(multiplier), shift};
}

std::string shared_source(const Dialect& dialect, const std::optional<Conversion>& conversion) {
  std::string start = concat(dialect_prelude(dialect), kShared);
  if (!conversion) return start;
  return concat(start, "typedef dv_u", 8 * conversion->dst.size, " dst_item;\ntypedef dv_u",
                8 * conversion->src.size, " src_item;\n", conversion_source(*conversion));
}

WordSource word_source(const CopyKernelForm& form) {
  const std::optional<Conversion>& conversion = form.conversion;
  const std::int64_t numbers = conversion ? form.word / conversion->dst.size : 1;
  const std::int64_t src_word = conversion ? numbers * conversion->src.size : form.word;
  const std::string word = concat("dv_word", form.word);
  const std::string from = concat("dv_src_word", form.word);
  const std::string function = conversion ? concat("dv_converted", form.word) : "";
  WordSource source = {
      .declarations =
          concat("typedef ", word_type(form.word, form.is_misaligned), ' ', word, ";\ntypedef ",
                 word_type(src_word, form.is_misaligned), ' ', from, ";\n"),
      .selection = concat("\ntypedef ", word, " word;\ntypedef ", from, " src_word;\n",
                          "#undef CONVERTED\n#define CONVERTED ", function, '\n')};
  if (conversion) {
    source.declarations +=
        concat("DEFINE_CONVERTED(", function, ", ", word, ", ", from, ", ", numbers, ")\n");
  }
  return source;
}

std::string_view gather_loop_source() { return kGatherLoop; }

std::string define(std::string_view name, std::int64_t value) {
  return concat("#define ", name, " (", value, ")\n");
}

std::string CopyKernelForm::describe() const {
  if (!conversion) return describe_layout(*this);
  return concat(describe_layout(*this), ", converting ", detail::describe(*conversion));
}

std::int64_t CopyKernelForm::words_per_thread() const {
  if (method == Method::RealignedRows) return 2;  // Each takes at least two loads.
  return method == Method::Gather || method == Method::Fill ? 4 : 0;
}

std::string CopyKernelForm::source(const Dialect& dialect) const {
  const WordSource words = word_source(*this);
  const std::string start =
      concat(shared_source(dialect, conversion), words.declarations, words.selection,
             "typedef dv_u", 8 * item, " item;\n", define("WORD", word), define("ITEM", item),
             define("ITEMS", word / item), define("THREADS", kCopyBlockSize),
             define("CAPACITY", CopyLoops::kCapacity),
             define("PATTERN_QUADS", sizeof(FillPattern::bytes) / 4));
  if (method == Method::Gather) {
    return concat(start, define("BATCH", words_per_thread()), kCommon, kGatherStart, kGatherLoop,
                  '}');
  }
  if (method == Method::Fill) {
    return concat(start, define("BATCH", words_per_thread()), kCommon, kFill);
  }
  if (method == Method::RealignedRows || method == Method::RealignedTiles) {
    return concat(start, realigning_definitions(*this), kCommon, realigning_body(*this));
  }
  if (method == Method::Tiled) {
    return concat(start, define("TILE_X", tile_x), define("TILE_Y", tile_y),
                  define("PITCH", tile_pitch(*this)),
                  define("BATCH", tile_x * tile_y / kCopyBlockSize), kCommon, kTiled);
  }
  return concat(start, define("CHANNELS", channels), kCommon, kPlanesStart,
                method == Method::Interleave ? kInterleave : kDeinterleave);
}

}  // namespace devferry::detail
