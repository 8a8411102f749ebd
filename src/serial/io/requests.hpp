#pragma once

// Cuts reads into boxes that each need one range of a file, and joins neighbours into requests.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "serial/io/reader.hpp"

namespace devferry::detail {

/// A rectangular part of a read.
struct Box {
  const Read* read = nullptr;
  Layout from;       ///< In the tensor.
  Layout to;         ///< In the destination's buffer.
  ByteRange blocks;  ///< The part of the tensor that has to be read.
  /// Whether both layouts are one row of adjacent elements, of which none straddles two blocks.
  bool is_linear = false;

  std::int64_t file_position() const {
    return read->shard->header.tensors[read->tensor].bytes.begin + blocks.begin;
  }
};

struct FileRequest {
  const Shard* shard = nullptr;
  ByteRange bytes;  ///< In the file.
  std::span<const Box> boxes;
  /// Whether it has to wait for the storage. False if the page cache seems to hold it.
  bool is_cold = true;
};

class Requests {
 public:
  /// The reads must outlive it.
  explicit Requests(std::span<const Read* const> reads);
  Requests(const Requests&) = delete;
  Requests& operator=(const Requests&) = delete;

  /// In the order of the files, and of the bytes in each.
  const std::vector<FileRequest>& all() const { return requests_; }

 private:
  void add_read(const Read& read, std::int64_t max_bytes);
  void add_halves(const Read& read, const Layout& from, const Layout& to, std::int64_t max_bytes);
  void join_boxes();
  void find_cached();

  std::vector<Box> boxes_;
  std::vector<FileRequest> requests_;
  std::int64_t nbytes_ = 0;
};

}  // namespace devferry::detail
