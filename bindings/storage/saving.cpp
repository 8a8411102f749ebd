// Saves, whether blocking, in the background or by a manager. `_saving.py` drives them.

#include <cerrno>
#include <csignal>
#include <utility>
#include <vector>

#include "bindings/common/arguments.hpp"
#include "bindings/storage/options.hpp"
#include "bindings/storage/serial.hpp"
#include "bindings/storage/stores.hpp"
#include "bindings/storage/trees.hpp"
#include "serial/format/leaves.hpp"
#include "serial/format/split.hpp"
#include "serial/ranks/rounds.hpp"
#include "serial/step_folder.hpp"

namespace devferry::python {
namespace {

using detail::Failure;

/// `link` is a `_groups.Link`, or `None`.
std::optional<Group> to_group(nb::handle link) {
  if (link.is_none()) return std::nullopt;
  const auto all_gather = [kept = Kept(link)](const std::string& own) {
    const GilHeld gil;
    std::vector<std::string> all;
    for (const nb::handle item : kept["all_gather"](nb::bytes(own.data(), own.size()))) {
      const auto bytes = nb::cast<nb::bytes>(item);
      all.emplace_back(bytes.c_str(), bytes.size());
    }
    return all;
  };
  return Group{nb::cast<int>(link.attr("rank")), nb::cast<int>(link.attr("size")), all_gather};
}

Metadata to_metadata(nb::handle mapping) {
  Metadata metadata;
  if (mapping.is_none()) return metadata;
  if (!nb::hasattr(mapping, "items")) {
    fail<TypeError>("metadata must map strings to strings, not be a ", class_name(mapping));
  }
  for (const nb::handle item : mapping.attr("items")()) {
    const std::string key = to_text(item[0], "a metadata key");
    metadata[key] = to_text(item[1], ("metadata " + detail::in_quotes(key)).c_str());
  }
  return metadata;
}

Failure describe_python_error(const nb::python_error& error) {
  Failure failure{Failure::Kind::Other, class_name(error.value())};
  try {
    const nb::bytes text(nb::str(error.value()).attr("encode")("utf-8", "replace"));
    if (text.size() > 0) failure.message += concat(": ", text.c_str());
    if (error.matches(PyExc_OSError)) {
      failure.kind = Failure::Kind::File;
      if (!nb::try_cast(error.value().attr("errno"), failure.error_number))
        failure.error_number = EIO;
    }
  } catch (const nb::python_error&) {  // NOLINT(bugprone-empty-catch): its class's name will do.
  }
  if (error.matches(PyExc_ValueError)) failure.kind = Failure::Kind::Value;
  if (error.matches(PyExc_TypeError)) failure.kind = Failure::Kind::Type;
  if (error.matches(PyExc_MemoryError)) failure.kind = Failure::Kind::Memory;
  return failure;
}

std::optional<Failure> describe_if_python(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const nb::python_error& error) {
    const GilHeld gil;
    return describe_python_error(error);
  } catch (...) {
    return std::nullopt;
  }
}

/// Calls `work` without the GIL. A job keeps its exception, and nanobind empties any Python error
/// that reaches it, so it gets a copy.
template <class Work>
auto with_kept_failure(const Work& work) {
  try {
    return without_gil(work);
  } catch (const nb::python_error& error) {
    throw nb::python_error(error);
  }
}

struct PyJob {
  std::shared_ptr<detail::SaveJob> job;
};

/// A save whose arguments have been converted. No other rank has heard of it yet.
struct PreparedSave {
  PreparedSave(nb::handle location, nb::handle object, nb::handle metadata, bool durable,
               nb::handle progress, nb::handle max_shard_size, nb::handle link)
      : has_progress(!progress.is_none()) {
    SaveOptions options{to_metadata(metadata), durable, to_progress(progress),
                        to_shard_size(max_shard_size), to_group(link)};
    const Location place(location);
    NotedTree noted = to_tree(object, !link.is_none());
    request = {place.shared_store(), place.path(), std::move(options), std::move(noted.notes)};
    tree = std::move(noted.tree);
  }

  void run() const {
    without_gil([&] { detail::save_now(request, tree); });
  }

  PyJob start() {
    // Without a callback, reports only check for Ctrl-C, and they would need the GIL.
    if (!has_progress) request.options.progress = nullptr;
    return {
        with_kept_failure([&] { return detail::save_in_background(std::move(request), tree); })};
  }

  bool has_progress;
  detail::SaveRequest request;
  Tree tree;
};

void abandon_save(nb::handle link, nb::handle error, bool in_background) {
  const Group group = *to_group(link);
  PyErr_SetObject(error.type().ptr(), error.ptr());
  const std::exception_ptr failure = std::make_exception_ptr(nb::python_error());
  with_kept_failure([&] {
    in_background ? detail::abandon_in_background(group, failure)
                  : detail::abandon_now(group, failure);
  });
}

/// Like `signal.signal` for `SIGINT`, but keeps any native handler that stands before Python's. An
/// OpenCL driver's LLVM has one, and without it ignores a launcher's later `SIGQUIT`.
void set_interrupt_handler(nb::handle handler) {
  struct sigaction native{};
  sigaction(SIGINT, nullptr, &native);
  nb::module_::import_("signal").attr("signal")(SIGINT, handler);
  sigaction(SIGINT, &native, nullptr);
}

void bind_step_folder(nb::module_& module) {
  using detail::StepFolder;
  nb::class_<StepFolder>(module, "StepFolder")
      .def(
          "__init__",
          [](StepFolder* self, nb::handle location, nb::handle keep, nb::handle link) {
            const Location place(location);
            new (self)
                StepFolder(place.shared_store(), place.path(),
                           {keep.is_none() ? std::nullopt : std::optional(to_integer(keep, "keep")),
                            *to_group(link)});
          },
          required("location"), required("keep"), required("link"))
      .def_static(
          "name_of",
          [](nb::handle step) { return to_str(StepFolder::name_of(to_integer(step, "a step"))); },
          required("step"))
      .def("save",
           [](StepFolder& self, nb::handle step, PreparedSave& save) {
             const std::int64_t number = to_integer(step, "a step");
             return PyJob{with_kept_failure(
                 [&] { return self.save(number, save.tree, std::move(save.request.notes)); })};
           })
      .def("wait", [](StepFolder& self) { with_kept_failure([&] { self.wait(); }); })
      .def("latest",
           [](StepFolder& self) {
             const std::optional<std::int64_t> step =
                 with_kept_failure([&] { return self.latest(); });
             return step ? nb::cast(*step) : nb::none();
           })
      .def("steps", [](StepFolder& self) {
        nb::list steps;
        for (const std::int64_t step : with_kept_failure([&] { return self.steps(); }))
          steps.append(step);
        return steps;
      });
}

}  // namespace

void bind_saving(nb::module_& module) {
  detail::set_failure_describer(describe_if_python);
  detail::leave_exit_to_program();
  nb::class_<PyJob>(module, "SaveJob")
      .def("wait",
           [](const PyJob& self) {
             with_kept_failure([&] {
               self.job->wait();
               if (self.job->failure()) std::rethrow_exception(self.job->failure());
             });
           })
      .def("is_ours", [](const PyJob& self) { return self.job->is_ours(); })
      .def("mark_seen", [](const PyJob& self) { self.job->mark_seen(); });
  nb::class_<PreparedSave>(module, "PreparedSave")
      .def(nb::init<nb::handle, nb::handle, nb::handle, bool, nb::handle, nb::handle, nb::handle>(),
           required("location"), required("tree"), required("metadata"), nb::arg("durable"),
           required("progress"), required("max_shard_size"), required("link"))
      .def("run", &PreparedSave::run)
      .def("start", &PreparedSave::start);
  module.def("check_box", [](nb::handle shape, nb::handle offset, nb::handle extents) {
    detail::check_box(to_dims(shape, "shape"),
                      {0, to_dims(offset, "offset"), to_dims(extents, "a shard's shape")});
  });
  module.def("set_interrupt_handler", set_interrupt_handler);
  module.def("abandon_save", abandon_save);
  module.def("wait_for_saves", [] { without_gil(detail::wait_for_saves); });
  module.def("finish_saves", [] { without_gil(detail::finish_saves); });
  bind_step_folder(module);
}

}  // namespace devferry::python
