#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "bindings/exchange/libraries/torch.hpp"
#include "devferry/buffer.hpp"

namespace devferry::python {

/// Buffers that are imported once and then used by many calls. It does for all of them what
/// `PyBuffer::usable` and `write_to` do for one, in far less time than a small copy takes for each.
/// Every method needs the GIL.
class KeptOperands {
 public:
  /// Both lists may have repeats.
  KeptOperands(std::span<const Buffer> written, std::span<const Buffer> read);

  /// Throws if a library has moved or freed any of the memory.
  void before_use() const;

  void note_write() const;

 private:
  /// Tells, without calling PyTorch, that a storage still has the memory that it had.
  ///
  /// It compares the words at the start of the C++ object behind the storage. They hold the
  /// address, the size, and the deleter that copy-on-write replaces. PyTorch does not promise that
  /// layout, so a watch exists only if the address and the size are found there, and a change only
  /// means that the exporter has to be asked.
  struct StorageWatch {
    const std::int64_t* words = nullptr;
    std::array<std::int64_t, 5> seen = {};
    const detail::Exporter* exporter = nullptr;

    static std::optional<StorageWatch> of(const detail::Exporter& exporter);
  };

  std::vector<Buffer> buffers_;  ///< They keep the exporters alive.
  std::vector<Buffer> with_sharers_;
  std::vector<StorageWatch> watches_;
  std::vector<const detail::Exporter*> unwatched_;
  nb::tuple written_tensors_;
  std::vector<const detail::Exporter*> written_others_;
};

}  // namespace devferry::python
