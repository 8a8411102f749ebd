#include "serial/packing/transfers.hpp"

#include <algorithm>
#include <utility>

#include "array/copy_batch.hpp"

namespace devferry::detail {
namespace {

Layout on_host(const Dims& shape, std::int64_t offset) {
  return shape.size() == 1 ? Layout(shape, {1}, 1, offset)
                           : Layout::compact(shape, 1).shifted(offset);
}

void transfer(std::span<const Piece> pieces, bool to_host, const std::optional<Queue>& queue) {
  if (pieces.empty()) return;
  std::byte* const first = pieces.front().host;
  const Buffer block =
      Buffer::wrap(std::span(first, pieces.back().host + pieces.back().bytes.layout().nbytes()));
  std::vector<PreparedCopy> copies;
  copies.reserve(pieces.size());
  for (const auto& [bytes, address] : pieces) {
    const Array host(block, bytes.dtype(), on_host(bytes.shape(), address - first));
    copies.emplace_back(to_host ? host : bytes, to_host ? bytes : host);
  }
  CopyBatch(copies, CopyBatch::Runs::Once).run(queue);
}

}  // namespace

void for_each_box(const Layout& layout, ByteRange range, FunctionRef<void(Layout)> visit) {
  if (range.size() == layout.size()) {
    visit(layout);
    return;
  }
  const std::int64_t row = layout.size() / layout.shape()[0];
  while (range.size() > 0) {
    const std::int64_t first = range.begin / row;
    const std::int64_t skipped = range.begin % row;
    if (skipped == 0 && range.size() >= row) {
      visit(layout.index({Slice{first, range.end / row}}));
      range.begin = range.end / row * row;
    } else {
      const std::int64_t count = std::min(row - skipped, range.size());
      for_each_box(layout.index({first}), {skipped, skipped + count}, visit);
      range.begin += count;
    }
  }
}

void download(std::span<const Piece> pieces, const std::optional<Queue>& queue) {
  transfer(pieces, true, queue);
}

void upload(std::span<const Piece> pieces, const std::optional<Queue>& queue) {
  transfer(pieces, false, queue);
}

void append_pieces(std::vector<Piece>& pieces, const Array& bytes, ByteRange range,
                   std::byte* host) {
  for_each_box(bytes.layout(), range, [&](Layout box) {
    const std::int64_t nbytes = box.nbytes();
    pieces.push_back({bytes.with(std::move(box)), host});
    host += nbytes;
  });
}

}  // namespace devferry::detail
