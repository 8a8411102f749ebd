#include "array/copy_kernel_realigning.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

// A quad is four bytes in one register. Arrays of quads are indexed only by constants, so that they
// stay in registers.
constexpr std::string_view kWindows = R"(
typedef struct { dv_u32 quads[4 * LOADS + 4], shift; } dv_window;

/* Where a byte of a destination pixel lies in its source pixel. */
#define ORDER(byte) (int)(ORDER_DIGITS >> (byte) * 4 & 15)
/* The offset of the window that starts with `pixel`. */
#define WINDOW_AT(pixel) ((dv_i64)(STRIDE < 0 ? (pixel) + PIXELS - 1 : (pixel)) * STRIDE)
#define BYTE_OF(quads, i) (quads[(i) / 4] >> (i) % 4 * 8 & 255)
#define PIXEL_BYTE(window, pixel, byte) \
  BYTE_OF(window.quads, (int)((pixel) * STRIDE - WINDOW_AT(0)) + ORDER(byte))

/* Whether the words around a window lie within the source's span. The few windows at its ends do
   not, and are copied byte by byte. */
#define IS_INSIDE(at) \
  ((at) >= a.src_begin + (WORD - ITEM) && (at) <= a.src_end - (WINDOW + WORD - ITEM))

#define LOAD_WINDOW(window, at, wanted) { \
    window.shift = MISALIGNMENT(src + (at)); \
    UNROLLED(n, LOADS + 1) { \
      dv_quads loaded; \
      UNROLLED(q, 4) loaded.quads[q] = 0; \
      if (n < LOADS && (wanted) && (n * WORD < WINDOW || n * WORD < WINDOW + window.shift)) { \
        loaded.whole = LOAD((at) - window.shift + n * WORD); \
      } \
      UNROLLED(q, 4) window.quads[4 * n + q] = loaded.quads[q]; \
    } \
  }

/* Drops the first `bytes` bytes, a multiple of ITEM up to `most`, and keeps `count` quads. */
#define SHIFT_DOWN(quads, count, bytes, most) { \
    if (ITEM <= 8 && (most) >= 8) UNROLLED(q, (count) + 2) { \
      const dv_u32 low = quads[q], high = quads[q + 2]; \
      quads[q] = (bytes) & 8 ? high : low; \
    } \
    if (ITEM <= 4 && (most) >= 4) UNROLLED(q, (count) + 1) { \
      const dv_u32 low = quads[q], high = quads[q + 1]; \
      quads[q] = (bytes) & 4 ? high : low; \
    } \
    if (ITEM <= 2 && (most) >= 1) UNROLLED(q, count) { \
      quads[q] = FUNNEL(quads[q], quads[q + 1], bytes); \
    } \
  }
#define ALIGN_WINDOW(window) SHIFT_DOWN(window.quads, (WINDOW + 3) / 4, window.shift, WORD - ITEM)
)";

// The first loop iterates over the aligned words that a destination row may touch. A word may start
// inside a pixel, so the thread assembles whole pixels and then drops the bytes before the word.
// When pixels are split into planes, a thread visits the planes in turn, so that all but the first
// find the source in cache.
constexpr std::string_view kRows = R"({
  const dv_u32 block = (dv_u32)DV_BLOCK_DIM_X;
  const dv_u32 first = (dv_u32)DV_BLOCK_X * block * BATCH + (dv_u32)DV_THREAD_X;
  dv_u32 slot[BATCH], rest[BATCH];
  dv_i64 to[BATCH], from[BATCH];
  UNROLLED(j, BATCH) {
    rest[j] = first + j * block;
    to[j] = a.dst_offset;
    from[j] = a.src_offset;
    const dv_u32 row = QUOTIENT(rest[j], a.loops[0]);
    slot[j] = rest[j] - row * a.loops[0].extent;
    rest[j] = row;
  }
  _Pragma("unroll 1") for (int k = 1; k < a.end - 1; ++k) {
    UNROLLED(j, BATCH) { dv_u32 index; STEP(k, index, rest[j], to[j], from[j]) }
  }
  UNROLLED(j, BATCH) {
    to[j] += rest[j] * a.loops[a.end - 1].dst;
    from[j] += rest[j] * a.loops[a.end - 1].src;
  }

  _Pragma("unroll 1") for (int plane = 0; plane < DST_PLANES; ++plane) {
    dv_window windows[BATCH][SRC_PLANES];
    int begin[BATCH], phase[BATCH];
    bool wanted[BATCH], inside[BATCH];
    UNROLLED(j, BATCH) {
      begin[j] = (int)(slot[j] * WORD - MISALIGNMENT(dst + to[j]));
      const dv_u32 position = begin[j] + WORD * PIXEL;
      phase[j] = position % PIXEL;
      const dv_i64 at = from[j] + WINDOW_AT((int)(position / PIXEL) - WORD);
      inside[j] = wanted[j] = first + j * block < a.x_count && begin[j] < a.row_bytes;
      UNROLLED(p, SRC_PLANES) inside[j] &= IS_INSIDE(at + p * a.src_step);
      UNROLLED(p, SRC_PLANES) LOAD_WINDOW(windows[j][p], at + p * a.src_step, inside[j])
    }
    UNROLLED(j, BATCH) {
      if (inside[j]) {
        dv_u32 pixels[8];
        UNROLLED(p, SRC_PLANES) ALIGN_WINDOW(windows[j][p])
        UNROLLED(q, 8) pixels[q] = 0;
        UNROLLED(i, PIXEL - ITEM + WORD) {
          const int pixel = i / PIXEL, byte = i % PIXEL;
          pixels[i / 4] |= PIXEL_BYTE(windows[j][PLANE_OF(byte)], pixel, byte) << i % 4 * 8;
        }
        SHIFT_DOWN(pixels, 4, phase[j], PIXEL - ITEM)
        dv_quads value;
        UNROLLED(q, 4) value.quads[q] = pixels[q];
        STORE_IN_ROW(to[j], begin[j], value)
      } else if (wanted[j]) {
        const int end = AT_MOST(begin[j] + WORD, a.row_bytes);
        _Pragma("unroll 1") for (int i = begin[j] < 0 ? 0 : begin[j]; i < end; ++i) {
          const dv_i64 pixel = from[j] + (dv_i64)(i / PIXEL) * STRIDE;
          dst[to[j] + i] = src[pixel + PLANE_OF(i % PIXEL) * a.src_step + ORDER(i % PIXEL)];
        }
      }
      to[j] += a.dst_step;
      from[j] += a.src_step;
    }
  }
})";

// Threads transpose cells in registers and put them into shared memory in the destination's order.
// Then each aligned destination word is cut from two words of shared memory. To avoid bank
// conflicts, the rows of a cell lie CELLS_Y apart there, and each row is padded by one word. The
// first two loops iterate over tiles.
constexpr std::string_view kTiles = R"({
  DV_SHARED union {
    word words[PIXELS * CELLS_Y][PITCH];
    dv_u32 quads[PIXELS * CELLS_Y][PITCH * 4];
    dv_u8 bytes[PIXELS * CELLS_Y][PITCH * WORD];
  } tile;
  dv_u32 block = (dv_u32)DV_BLOCK_X, first_x, first_y;
  dv_i64 to = a.dst_offset, from = a.src_offset;
  STEP(0, first_x, block, to, from)
  STEP(1, first_y, block, to, from)
  STEPS(2, a.end, block, to, from)
  first_x *= STEP_X;
  first_y *= PIXELS * CELLS_Y;
#define CELL(t, j) ((t) / CELLS_Y + (j) * (THREADS / CELLS_Y))
#define SOURCE_ROW(x) (from + (dv_i64)((x) < 0 ? 0 : AT_MOST(x, last_x)) * a.src_step)

  EACH_THREAD(t) {
    const int last_x = a.row_bytes / PIXEL - 1;
    const dv_u32 y = first_y + t % CELLS_Y * PIXELS;
    dv_window windows[BATCH][CELL_X];
    bool wanted[BATCH], inside[BATCH];
    UNROLLED(j, BATCH) {
      const int x = (int)(first_x + CELL(t, j) * CELL_X) - HALO;
      dv_i64 at[CELL_X];
      UNROLLED(r, CELL_X) at[r] = SOURCE_ROW(x + r) + WINDOW_AT(y);
      wanted[j] = x + CELL_X > 0 && x <= last_x && y < a.y_count;
      inside[j] = wanted[j] & IS_INSIDE(at[0]) & IS_INSIDE(at[CELL_X - 1]);
      UNROLLED(r, CELL_X) LOAD_WINDOW(windows[j][r], at[r], inside[j])
    }
    UNROLLED(j, BATCH) {
      if (inside[j]) {
        UNROLLED(r, CELL_X) ALIGN_WINDOW(windows[j][r])
        UNROLLED(c, PIXELS) UNROLLED(q, CELL_X * PIXEL / 4) {
          dv_u32 quad = 0;
          UNROLLED(i, 4) {
            const int r = (4 * q + i) / PIXEL, byte = (4 * q + i) % PIXEL;
            quad |= PIXEL_BYTE(windows[j][r], c, byte) << i * 8;
          }
          tile.quads[c * CELLS_Y + t % CELLS_Y][CELL(t, j) * (CELL_X * PIXEL / 4) + q] = quad;
        }
      } else if (wanted[j]) {
        const dv_u32 width = CELL_X * PIXEL, count = AT_MOST(a.y_count - y, PIXELS) * width;
        _Pragma("unroll 1") for (dv_u32 n = 0; n < count; ++n) {
          const dv_u32 c = n / width, i = CELL(t, j) * width + n % width;
          const int x = (int)(first_x + i / PIXEL) - HALO;
          tile.bytes[c * CELLS_Y + t % CELLS_Y][i] =
              src[SOURCE_ROW(x) + (dv_i64)(y + c) * STRIDE + ORDER(i % PIXEL)];
        }
      }
    }
  }
  DV_BARRIER();

  EACH_THREAD(t) _Pragma("unroll 1") for (dv_u32 n = t; n < PIXELS * CELLS_Y * SLOTS; n += THREADS) {
    const dv_u32 row = n / SLOTS, slot = n % SLOTS;
    const dv_u32 y = first_y + row % CELLS_Y * PIXELS + row / CELLS_Y;
    const dv_i64 at = to + y * a.dst_step;
    const int start = (int)(slot * WORD - MISALIGNMENT(dst + at + first_x * PIXEL));
    const int begin = (int)first_x * PIXEL + start;
    if (start + WORD <= STEP_X * PIXEL && y < a.y_count && begin < a.row_bytes) {
      const dv_u32 position = start + HALO * PIXEL;
      dv_u32 pair[8];
      dv_quads value;
      UNROLLED(w, 2) {
        value.whole = tile.words[row][position / WORD + w];
        UNROLLED(q, 4) pair[4 * w + q] = value.quads[q];
      }
      SHIFT_DOWN(pair, 4, position, WORD - ITEM)
      UNROLLED(q, 4) value.quads[q] = pair[q];
      STORE_IN_ROW(at, begin, value)
    }
  }
})";

// This many threads read one row of the source, or of shared memory, which covers all its banks.
constexpr std::int64_t kThreadsPerRow = 8;
// Bounds what a thread holds, and keeps a tile within the 32 KiB that every OpenCL device has.
constexpr std::int64_t kThreadBytes = 96;
constexpr std::int64_t kMaxCellsPerThread = 2;

SourceWindow window_of(const CopyKernelForm& form, std::int64_t pixels) {
  const std::int64_t bytes =
      ((pixels - 1) * std::abs(form.pixel.stride)) + std::ranges::max(form.pixel.order) + 1;
  return {pixels, bytes, ceil_div(bytes + kRealignedWord - form.item, kRealignedWord)};
}

}  // namespace

SourceWindow row_window(const CopyKernelForm& form) {
  return window_of(form, ceil_div(form.pixel.size - form.item + kRealignedWord, form.pixel.size));
}

RealignedTile realigned_tile(const CopyKernelForm& form) {
  const std::int64_t size = form.pixel.size;
  const std::int64_t cell_x = 4 / std::gcd(size, 4);  // The fewest pixels that make whole quads.
  const auto widest = [&](std::int64_t loads) {
    std::int64_t pixels = 1;
    while (window_of(form, pixels + 1).loads <= loads &&
           (pixels + 1) * cell_x * size <= kThreadBytes) {
      ++pixels;
    }
    // If one pixel fewer makes whole words, neighbouring windows share no word of an aligned
    // source.
    if (pixels > 1 && (pixels - 1) * size == kRealignedWord) --pixels;
    return window_of(form, pixels);
  };
  // A window takes two loads, unless whole pixels would leave much of them unused.
  SourceWindow window = widest(2);
  if (window.pixels * std::abs(form.pixel.stride) < kRealignedWord - 1) window = widest(3);
  const std::int64_t batch =
      std::min(kThreadBytes / (window.pixels * cell_x * size), kMaxCellsPerThread);
  return {.window = window,
          .cell_x = cell_x,
          .cells_x = batch * kCopyBlockSize / kThreadsPerRow,
          .cells_y = kThreadsPerRow,
          .halo = ceil_div(kRealignedWord, size)};
}

std::string realigning_definitions(const CopyKernelForm& form) {
  const PixelMap& pixel = form.pixel;
  std::uint64_t digits = 0;
  for (std::int64_t i = 0; i < pixel.size; ++i) digits |= std::uint64_t{pixel.order[i]} << (4 * i);
  const auto common = [&](const SourceWindow& window) {
    return concat(define("PIXEL", pixel.size), define("STRIDE", pixel.stride),
                  "#define ORDER_DIGITS (dv_u64)", digits, "ul\n", define("PIXELS", window.pixels),
                  define("WINDOW", window.bytes), define("LOADS", window.loads), kWindows);
  };
  if (form.method == CopyKernelForm::Method::RealignedRows) {
    return concat(define("BATCH", form.words_per_thread()), define("SRC_PLANES", pixel.src_planes),
                  define("DST_PLANES", pixel.dst_planes),
                  "#define PLANE_OF(byte) ((byte) / (PIXEL / SRC_PLANES))\n",
                  common(row_window(form)));
  }
  const RealignedTile tile = realigned_tile(form);
  const std::int64_t words = tile.cells_x * tile.cell_x * pixel.size / kRealignedWord;
  return concat(define("BATCH", tile.cells_x * tile.cells_y / kCopyBlockSize),
                define("CELL_X", tile.cell_x), define("CELLS_Y", tile.cells_y),
                define("HALO", tile.halo), define("STEP_X", tile.step_x()), define("SLOTS", words),
                define("PITCH", words + 1), common(tile.window));
}

std::string_view realigning_body(const CopyKernelForm& form) {
  return form.method == CopyKernelForm::Method::RealignedRows ? kRows : kTiles;
}

}  // namespace devferry::detail
