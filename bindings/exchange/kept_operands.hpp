#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "bindings/common/python.hpp"
#include "devferry/array.hpp"
#include "runtime/exporter.hpp"
#include "support/function_ref.hpp"

namespace devferry::python {

/// The operands of a plan, which are imported once and then used by many calls. It does for all of
/// them what `PyBuffer::usable` and `write_to` do for one, in far less time than a small copy takes
/// for each. Every method needs the GIL.
class KeptOperands {
 public:
  enum class Role : std::uint8_t { Destination, Source };

  /// Views `object`, and returns the array to give to the core. `pair` is for messages.
  Array add(nb::handle object, Role role, std::size_t pair);

  /// Call this after the last `add`, once only the core's plan has the arrays.
  void finish();

  /// Calls `work`, which may release the GIL, and then notifies the destinations' libraries. Throws
  /// first if a library has moved or freed any of the memory.
  void use(detail::FunctionRef<void()> work);

  /// For `tp_traverse`.
  int traverse(visitproc visit, void* arg) const;

 private:
  struct Check {
    const detail::Exporter* exporter = nullptr;
    std::size_t pair = 0;

    void run() const;
  };

  /// Tells, without calling PyTorch, that a storage still has the memory that it had.
  ///
  /// It compares the words at the start of the C++ object behind the storage. They hold the
  /// address, the size, and the deleter that copy-on-write replaces. PyTorch does not promise that
  /// layout, so a watch exists only if the address and the size are found there, and a change only
  /// means that the exporter has to be asked.
  struct StorageWatch {
    const std::int64_t* words = nullptr;
    std::array<std::int64_t, 5> seen = {};
    Check check = {};

    static std::optional<StorageWatch> of(const Check& check);
  };

  /// What `add` knows of one operand's memory.
  struct Known {
    Buffer buffer;
    bool is_written = false;
  };

  void keep(const Buffer& buffer, std::size_t pair);
  void keep_as_written(const Buffer& buffer);
  void note_write() const;

  /// The core's buffers keep the views alive, and not their memory directly, so that the garbage
  /// collector can follow the references. They share the one reference that `keeper_` has.
  nb::handle views_;
  std::shared_ptr<const void> keeper_;
  std::unordered_map<const void*, Known> known_;  ///< Empty after `finish`.

  std::vector<Buffer> buffers_;  ///< They keep the exporters alive.
  /// How many hold each of `buffers_` while no work is pending on them.
  std::vector<long> holders_at_rest_;
  int uses_under_way_ = 0;

  std::vector<Buffer> with_sharers_;
  std::vector<StorageWatch> watches_;
  std::vector<Check> unwatched_;
  nb::object written_tensors_ = nb::list();  ///< A tuple after `finish`.
  std::vector<const detail::Exporter*> written_others_;
};

}  // namespace devferry::python
