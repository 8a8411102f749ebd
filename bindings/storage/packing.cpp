#include <utility>
#include <vector>

#include "bindings/common/arguments.hpp"
#include "bindings/exchange/importing.hpp"
#include "bindings/exchange/libraries/torch.hpp"
#include "bindings/storage/serial.hpp"
#include "serial/packing/snapshot.hpp"

namespace devferry::python {
namespace {

/// Returns the payload, a list that describes the stored buffers, and a list that says where each
/// of `objects` lies in them.
nb::tuple pack_arrays(const nb::list& objects) {
  const std::vector<Array> arrays = import_leaves(objects);
  const detail::Snapshot snapshot = without_gil([&] { return detail::take_snapshot(arrays); });

  nb::list buffers;
  for (const detail::StoredBuffer& buffer : snapshot.buffers) {
    buffers.append(nb::make_tuple(buffer.nbytes, buffer.padding_before, buffer.alignment,
                                  checked(PyUnicode_InternFromString(buffer.place.device.c_str())),
                                  checked(PyUnicode_InternFromString(buffer.place.kind.c_str()))));
  }
  return nb::make_tuple(wrap(snapshot.payload), buffers, to_list(snapshot.views));
}

/// Returns a new buffer for each of `stored`, as an instance of the matching item of `classes`. A
/// class of `None` skips that buffer, and gives `None` in its place.
nb::list unpack_buffers(nb::handle payload, const nb::list& stored, const nb::list& classes,
                        DEVFERRY_PLACEMENT_PARAMETERS) {
  const Placement placement = to_placement(device, queue, allocator, kind);
  const Buffer bytes = import_bytes(payload, "the payload");
  std::vector<detail::StoredBuffer> buffers;
  for (const nb::handle one : stored) {
    buffers.push_back({to_integer(one[0], "nbytes"),
                       to_integer(one[1], "padding"),
                       to_integer(one[2], "alignment"),
                       {to_text(one[3], "device"), to_text(one[4], "kind")}});
  }
  if (classes.size() != buffers.size()) fail<FormatError>("a Packed is damaged");
  for (std::size_t i = 0; i < buffers.size(); ++i) buffers[i].is_wanted = !classes[i].is_none();
  std::vector<std::string> warnings;
  const std::vector<Buffer> restored =
      without_gil([&] { return detail::restore_snapshot(bytes, buffers, placement, warnings); });
  for (const std::string& warning : warnings) warn_of_placement(warning, 2);

  nb::list objects;
  auto next = restored.begin();
  for (const nb::handle type : classes) {
    objects.append(type.is_none() ? nb::none() : make_instance(type, PyBuffer{*next++}));
  }
  return objects;
}

/// Returns whether the array is best sent as its span, the number of bytes to send, and the array's
/// strides and offset within those bytes.
nb::tuple plan_frame(nb::handle object) {
  const Array array = import_array(object, "an array").array;
  const detail::Packing packing = detail::plan_packing({&array, 1}, detail::PackedForm::Smallest);
  const detail::Storage& storage = packing.storages.front();
  const Layout& layout = packing.views.front().layout;
  Dims strides = layout.strides();
  for (std::size_t i = 0; i < layout.rank() && !storage.is_span; ++i) {
    // Such a stride is never used, and must not give equal arrays different tokens in Dask.
    if (layout.shape()[i] == 1) strides[i] = 0;
  }
  return nb::make_tuple(storage.is_span, storage.bytes.layout().nbytes(), to_tuple(strides),
                        layout.size() > 0 ? layout.offset() : 0);
}

}  // namespace

std::vector<Array> import_leaves(const nb::list& objects) {
  std::vector<Array> arrays;
  arrays.reserve(objects.size());
  for (const nb::handle object : objects) arrays.push_back(import_array(object, "an array").array);
  return arrays;
}

nb::list to_list(const std::vector<detail::PackedView>& views) {
  nb::list list;
  for (const detail::PackedView& view : views) {
    list.append(nb::make_tuple(view.storage, to_tuple(view.layout.shape()),
                               to_tuple(view.layout.strides()), view.layout.offset()));
  }
  return list;
}

void bind_packing(nb::module_& module) {
  module.def("pack_arrays", pack_arrays);
  module.def("plan_frame", plan_frame);
  module.def("view_unresolved_tensor", [](nb::handle tensor) {
    if (!is_tensor(tensor)) fail<TypeError>("expected a tensor, not ", class_name(tensor));
    return to_view(tensor, import_unresolved_tensor(tensor));
  });
  module.def("unpack_buffers", unpack_buffers, required("payload"), nb::arg("stored"),
             nb::arg("classes"), nb::kw_only(), DEVFERRY_PLACEMENT_KEYWORDS);
}

}  // namespace devferry::python
