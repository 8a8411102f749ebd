#pragma once

// Cuts reads into boxes that each need one range of a file, and joins neighbours into requests.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "serial/io/reader.hpp"

namespace devferry::detail {

/// A rectangular part of a read.
struct Box {
  struct Layouts {
    Layout from;  ///< In the tensor.
    Layout to;    ///< In the destination's buffer.
  };

  const Read* read = nullptr;
  ByteRange span;    ///< The part of the tensor that holds its elements.
  ByteRange blocks;  ///< The part of the tensor that has to be read.
  /// Null for a linear box: one whose elements are adjacent and in the same order on both sides,
  /// and of which none straddles two blocks.
  std::unique_ptr<const Layouts> strided = nullptr;

  std::int64_t nbytes() const { return strided ? strided->from.nbytes() : span.size(); }
  std::int64_t file_position() const {
    return read->shard->header.tensors[read->tensor].bytes.begin + blocks.begin;
  }

  /// For a linear box, where the element at this byte of the tensor goes in the destination.
  std::int64_t destination_of(std::int64_t byte) const {
    const Layout& to = read->dst->layout();
    return to.offset() + ((byte - read->stored.offset()) / read->stored.itemsize() * to.itemsize());
  }

  /// The read must have a destination.
  Layouts layouts() const;
};

struct FileRequest {
  const ShardFile* shard = nullptr;
  ByteRange bytes;  ///< In the file.
  std::span<const Box> boxes;
  /// Whether it has to wait for the storage. False if the page cache seems to hold it.
  bool is_cold = true;
};

class Requests {
 public:
  /// The reads must outlive it.
  explicit Requests(std::span<const Read> reads);
  Requests(const Requests&) = delete;
  Requests& operator=(const Requests&) = delete;

  /// In the order of the files, and of the bytes in each.
  const std::vector<FileRequest>& all() const { return requests_; }

 private:
  std::int64_t request_bytes_for(const ShardFile& shard) const;
  void add_read(const Read& read, std::int64_t max_bytes);
  void add_halves(const Read& read, const Layout& from, const Layout& to, std::int64_t max_bytes);
  void join_boxes();
  void find_cached();

  std::vector<Box> boxes_;
  std::vector<FileRequest> requests_;
  std::int64_t nbytes_ = 0;
};

}  // namespace devferry::detail
