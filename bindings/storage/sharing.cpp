#include "devferry/sharing.hpp"

#include <string>
#include <utility>
#include <vector>

#include "bindings/common/arguments.hpp"
#include "bindings/common/objects.hpp"
#include "bindings/storage/serial.hpp"
#include "runtime/memory.hpp"
#include "serial/sharing/handle.hpp"
#include "serial/sharing/offers.hpp"
#include "serial/sharing/opening.hpp"

namespace devferry::python {
namespace {

std::string to_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

Shared share_arrays(const nb::list& objects, const nb::bytes& metadata) {
  const std::vector<Array> arrays = import_leaves(objects);
  std::string text = to_string(metadata);
  return without_gil([&] { return share(arrays, std::move(text)); });
}

/// Returns the metadata, the buffers, and a list that says where each array lies in them.
nb::tuple open_shared(const Shared& shared, bool readonly) {
  std::shared_ptr<const detail::SharedContents> contents;
  std::vector<Buffer> opened = without_gil([&] {
    contents = shared.handle().contents();
    return detail::open_buffers(*contents, readonly);
  });
  nb::list buffers;
  for (Buffer& buffer : opened) buffers.append(wrap(std::move(buffer)));
  return nb::make_tuple(to_bytes(contents->metadata), buffers, to_list(contents->views));
}

}  // namespace

void bind_sharing(nb::module_& module) {
  nb::class_<Shared>(module, "SharedArrays")
      .def("__init__",
           [](Shared* self, const nb::bytes& token) {
             const std::string text = to_string(token);
             new (self) Shared(without_gil([&] { return Shared::deserialize(text); }));
           })
      .def("serialize",
           [](const Shared& self, bool with_ticket) {
             return to_bytes(without_gil([&] { return self.handle().serialize(with_ticket); }));
           })
      .def("open", open_shared)
      .def("close", [](const Shared& self) { without_gil([&] { self.close(); }); })
      .def("clone", [](const Shared& self) { return Shared(self.handle().clone()); })
      .def("describe",
           [](const Shared& self) { return nb::str(self.handle().describe().c_str()); });
  module.def("share_arrays", share_arrays);
  module.def("tend_inherited_segments", detail::Segment::tend_inherited);
  module.def("is_shareable", [](std::uintptr_t address, std::int64_t nbytes) {
    return nbytes > 0 && detail::Segment::find(reinterpret_cast<std::byte*>(address), nbytes);
  });
  module.def("count_tickets", detail::count_tickets);
  module.def("retype_buffer", [](nb::handle type, const PyBuffer& buffer) {
    return make_instance(type, PyBuffer{buffer.buffer});
  });
  module.def("without_readonly_mark", [](const PyBuffer& buffer) {
    return wrap(detail::without_readonly_mark(buffer.buffer));
  });
}

}  // namespace devferry::python
