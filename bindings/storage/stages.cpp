// What the plug-in for `torch.distributed.checkpoint` needs from the core.

#include "serial/ranks/stages.hpp"

#include <vector>

#include "bindings/common/arguments.hpp"
#include "bindings/storage/serial.hpp"
#include "bindings/storage/stores.hpp"
#include "bindings/storage/trees.hpp"
#include "serial/background/tree_snapshot.hpp"

namespace devferry::python {
namespace {

nb::tuple write_share(nb::handle location, nb::handle object, int rank, int size) {
  const Location place(location);
  const Tree tree = to_tree(object, true).tree;
  const auto [file, report] = without_gil(
      [&] { return detail::write_share(place.store(), place.path(), tree, {rank, size}); });
  return nb::make_tuple(to_str(file.name), to_str(file.seal), to_str(report.outline),
                        nb::bytes(report.boxes.data(), report.boxes.size()));
}

/// `written` holds what `write_share` returned on each rank that called it.
void commit_shares(nb::handle location, nb::handle written, nb::handle tree, nb::handle notes) {
  const Location place(location);
  std::vector<detail::WrittenShare> shares;
  for (const nb::handle one : written) {
    const auto boxes = nb::cast<nb::bytes>(one[3]);
    shares.push_back({{to_text(one[0], "a name"), to_text(one[1], "a seal")},
                      {to_text(one[2], "an outline"), {boxes.c_str(), boxes.size()}}});
  }
  const Tree whole = to_tree(tree, true).tree;
  const Tree noted = to_tree(notes, true).tree;
  without_gil([&] { detail::commit_shares(place.store(), place.path(), shares, whole, noted); });
}

}  // namespace

void bind_stages(nb::module_& module) {
  module.def("prepare_folder", [](nb::handle location) {
    const Location place(location);
    without_gil([&] { detail::prepare_folder(place.store(), place.path()); });
  });
  module.def("write_share", write_share, required("location"), required("tree"), nb::arg("rank"),
             nb::arg("size"));
  module.def("commit_shares", commit_shares, required("location"), required("written"),
             required("tree"), required("notes"));
  module.def("snapshot_arrays", [](const nb::list& arrays) {
    const Tree tree = to_tree(arrays, false).tree;
    return from_tree(without_gil([&] { return detail::snapshot_of(tree); }));
  });
}

}  // namespace devferry::python
