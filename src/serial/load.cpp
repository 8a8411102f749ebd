#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "array/copying.hpp"
#include "array/route.hpp"
#include "devferry/checkpoint.hpp"
#include "runtime/ordering.hpp"
#include "serial/format/leaves.hpp"
#include "serial/io/chunks.hpp"
#include "serial/io/source.hpp"
#include "serial/packing/packer.hpp"
#include "serial/packing/transfers.hpp"

namespace devferry {
namespace detail {
namespace {

/// The destination of one stored tensor. A tensor that no array uses gets no buffer.
struct Target {
  bool is_used = false;
  AlignmentPadding padding;
  std::optional<Buffer> buffer;
  std::optional<Buffer> data;  ///< The part of `buffer` after the alignment padding.
};

using Targets = std::vector<Target>;

void read_chunk(const Shard& shard, const Targets& targets, const Chunk& chunk, Scratch& scratch) {
  const auto is_direct = [&](const Segment& segment) {
    const Buffer& data = *targets[segment.tensor].data;
    return is_on_host(*data.memory()) && is_ready(Footprint::of(data, segment.bytes, Mode::Write));
  };
  // Reading each tensor straight into its buffer is cheaper than copying it from the scratch
  // memory, unless the tensors are small.
  constexpr std::int64_t kDirectFrom = 16 * kKiB;
  if (chunk.bytes.size() >= kDirectFrom * std::ssize(chunk.segments) &&
      std::ranges::all_of(chunk.segments, is_direct)) {
    for (const auto& [tensor, bytes] : chunk.segments) {
      shard.read(tensor, bytes, address_of(*targets[tensor].data) + bytes.begin);
    }
    return;
  }

  const auto start = [&](const Scratch::Slot& slot) {
    std::byte* next = slot.bytes;
    shard.file.read(chunk.bytes.begin, std::span(next, chunk.bytes.size()));
    std::vector<Piece> pieces;
    pieces.reserve(chunk.segments.size());
    for (const auto& [tensor, bytes] : chunk.segments) {
      shard.verify(tensor, bytes.begin, std::span(next, bytes.size()));
      append_pieces(pieces, Array(*targets[tensor].data), bytes, next);
      next += bytes.size();
    }
    upload(pieces, slot.queue);
  };
  scratch.pass(chunk.bytes.size(), *targets[chunk.largest_tensor()].data, start);
}

class Loader {
 public:
  Loader(const Source& source, const LoadOptions& options) : source_(source), options_(options) {
    for (const Shard& shard : source.shards) targets_.emplace_back(shard.header.tensors.size());
  }

  Tree load() && {
    survey();
    allocate();
    read();
    return fill(source_.contents.tree);
  }

 private:
  void survey() {
    for (const StoredLeaf& leaf : source_.contents.leaves) {
      const Shard& shard = source_.shards[leaf.shard];
      shard.check_whole_bytes(leaf);
      if (leaf.role == StoredLeaf::Role::Array) {
        Target& target = targets_[leaf.shard][leaf.tensor];
        target.is_used = true;
        target.padding.include(leaf.dtype, leaf.layout);
      } else if (!options_.trust_code) {
        shard.file.refuse(concat(in_quotes(leaf.name), " is a kernel, which can run any code; ",
                                 "pass trust_code=True if you trust the file, or read its arrays ",
                                 "with `open`"));
      }
    }
  }

  void allocate() {
    std::set<std::string> warned;
    const std::function warn_once = [&](const std::string& warning) {
      if (options_.warn && warned.insert(warning).second) options_.warn(warning);
    };
    for (std::size_t i = 0; i < targets_.size(); ++i) {
      const Shard& shard = source_.shards[i];
      for (std::size_t tensor = 0; tensor < targets_[i].size(); ++tensor) {
        Target& target = targets_[i][tensor];
        if (!target.is_used) continue;
        const std::int64_t nbytes = shard.header.tensors[tensor].bytes.size();
        const std::int64_t padding_before = target.padding.nbytes();
        target.buffer =
            shard.allocate(tensor, padding_before + nbytes, options_.placement, warn_once);
        target.data = after_padding(*target.buffer, padding_before);
        if (target.data->memory()->region.sharers) {
          target.data = claim(Array(*target.data), Mode::Write).buffer();
        }
        total_ += nbytes;
      }
    }
  }

  void read() const {
    std::vector<Chunker::Work> works;
    works.reserve(targets_.size());
    ChunkRunner runner(total_, options_.progress);
    for (std::size_t i = 0; i < targets_.size(); ++i) {
      const Shard& shard = source_.shards[i];
      const Targets& targets = targets_[i];
      works.emplace_back([&](const Chunk& chunk, Scratch& scratch) {
        read_chunk(shard, targets, chunk, scratch);
      });
      Chunker chunker(runner, works.back(), shard.header.block_bytes);
      const std::vector<StoredTensor>& tensors = shard.header.tensors;
      std::vector<std::size_t> order;
      for (std::size_t tensor = 0; tensor < targets.size(); ++tensor) {
        if (targets[tensor].is_used) order.push_back(tensor);
      }
      std::ranges::sort(order, {}, [&](std::size_t tensor) { return tensors[tensor].bytes.begin; });
      for (const std::size_t tensor : order) {
        chunker.add(tensor, tensors[tensor].bytes, is_on_host(*targets[tensor].data->memory()));
      }
      chunker.flush();
    }
    runner.finish();
    runner.report();
  }

  Tree fill(const Tree& node) {
    if (const auto* dict = node.get_if<Tree::Dict>()) {
      Tree::Dict filled;
      filled.reserve(dict->size());
      for (const auto& [key, value] : *dict) filled.emplace_back(key, fill(value));
      return filled;
    }
    if (const Tree::List* items = items_of(node)) {
      Tree::List filled;
      filled.reserve(items->size());
      for (const Tree& item : *items) filled.push_back(fill(item));
      if (node.get_if<Tree::Tuple>() != nullptr) return Tree::Tuple{std::move(filled)};
      return filled;
    }
    const std::vector<StoredLeaf>& leaves = source_.contents.leaves;
    const bool is_stored = next_leaf_ < leaves.size() && leaves[next_leaf_].ordinal == ordinal_;
    ++ordinal_;
    return is_stored ? realize(leaves[next_leaf_++]) : node;
  }

  Tree realize(const StoredLeaf& leaf) const {
    if (leaf.role == StoredLeaf::Role::Code) {
      Tree::Code code{std::string(leaf.layout.nbytes(), '\0')};
      source_.shards[leaf.shard].read(leaf.tensor, leaf.layout.span(),
                                      reinterpret_cast<std::byte*>(code.bytes.data()));
      return code;
    }
    const Target& target = targets_[leaf.shard][leaf.tensor];
    const std::int64_t padding_before = target.padding.nbytes();
    return Array(*target.buffer, leaf.dtype,
                 padding_before == 0 ? leaf.layout : leaf.layout.shifted(padding_before));
  }

  const Source& source_;
  const LoadOptions& options_;
  std::vector<Targets> targets_;  ///< One entry for each shard.
  std::int64_t total_ = 0;
  std::size_t ordinal_ = 0;
  std::size_t next_leaf_ = 0;
};

}  // namespace
}  // namespace detail

Tree load(const std::filesystem::path& path, const LoadOptions& options) {
  const detail::Source source = detail::open_source(path);
  return detail::Loader(source, options).load();
}

}  // namespace devferry
