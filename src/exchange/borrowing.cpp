#include "exchange/borrowing.hpp"

#include <utility>

#include "runtime/memory.hpp"

namespace devferry::detail {

Array array_at(void* first, const Layout& layout, const DType& dtype, const Device& device,
               bool readonly, std::shared_ptr<const void> owner) {
  const ByteRange span = layout.span();
  auto* lowest = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(first) + span.begin);
  Buffer buffer = Buffer::from_pointer(lowest, span.size(), device, std::move(owner));
  if (readonly) make_read_only(buffer);
  return {std::move(buffer), dtype, span.begin == 0 ? layout : layout.shifted(-span.begin)};
}

}  // namespace devferry::detail
