#include "runtime/access.hpp"

namespace devferry::detail {

Footprint Footprint::of(const Buffer& buffer, ByteRange span, Mode mode) {
  const Position start = position_of(*buffer.memory());
  return {start.space, {start.offset + span.begin, start.offset + span.end}, mode};
}

Access Access::of(const Buffer& buffer, const Layout& layout, Mode mode) {
  Access access{Footprint::of(buffer, layout.span(), mode), buffer.memory()};
  if (layout.span().size() != layout.nbytes()) {
    constexpr std::uint64_t kMixer = 0x9E3779B97F4A7C15;
    access.pattern = layout.itemsize();
    for (std::size_t i = 0; i < layout.rank(); ++i) {
      access.pattern =
          (((access.pattern * kMixer) + layout.shape()[i]) * kMixer) + layout.strides()[i];
    }
    access.pattern = (access.pattern * 2) + 1;
  }
  return access;
}

Access Access::whole(const Buffer& buffer, Mode mode) {
  return {Footprint::of(buffer, {0, buffer.nbytes()}, mode), buffer.memory()};
}

}  // namespace devferry::detail
