#include "devferry/kernel.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>
#include <vector>

#include "array/creating.hpp"
#include "bindings/common/arguments.hpp"
#include "bindings/common/dtypes.hpp"
#include "bindings/common/gil.hpp"
#include "bindings/exchange/importing.hpp"
#include "bindings/kernels/kernel_arguments.hpp"
#include "bindings/kernels/launching.hpp"
#include "kernel/launch.hpp"
#include "kernel/stand_ins.hpp"
#include "layout/overlap.hpp"
#include "runtime/placing.hpp"

namespace devferry::python {
namespace {

using detail::KernelState;

LaunchConfig checked_config(LaunchConfig config) {
  detail::check_sizes(config);
  return config;
}

nb::tuple to_triple(const std::array<std::int64_t, 3>& extents) {
  return nb::make_tuple(extents[0], extents[1], extents[2]);
}

void bind_launch_config(nb::module_& module) {
  nb::class_<LaunchConfig>(module, "LaunchConfig")
      .def(
          "__init__",
          [](LaunchConfig* self, nb::handle grid, nb::handle block, nb::handle queue) {
            new (self) LaunchConfig(
                checked_config({to_dims(grid, "grid"), to_dims(block, "block"), to_stream(queue)}));
          },
          required("grid"), required("block"), optional("queue"))
      .def_static(
          "of_threads",
          [](nb::handle threads, nb::handle queue) {
            return checked_config({.queue = to_stream(queue), .threads = to_integer(threads, "n")});
          },
          required("threads"), optional("queue"))
      .def(
          "on",
          [](LaunchConfig self, nb::handle device) {
            self.device = to_device_argument(device);
            return self;
          },
          required("device"))
      .def_prop_ro("grid",
                   [](const LaunchConfig& self) { return to_triple(detail::sizes_of(self).grid); })
      .def_prop_ro("block",
                   [](const LaunchConfig& self) { return to_triple(detail::sizes_of(self).block); })
      .def_ro("shared_bytes", &LaunchConfig::shared_bytes)
      .def_prop_ro("threads", [](const LaunchConfig& self) {
        return self.threads ? nb::cast(*self.threads) : nb::none();
      });
}

void bind_state(nb::module_& module) {
  nb::class_<Kernel>(module, "KernelState")
      .def("__init__",
           [](Kernel* self, std::string name, std::string language,
              std::vector<std::string> options, bool boundscheck) {
             new (self) Kernel(std::make_shared<KernelState>(
                 std::move(name),
                 Kernel::Options{std::move(language), std::move(options), boundscheck}));
           })
      .def_prop_ro("name", &Kernel::name)
      .def_prop_ro("boundscheck",
                   [](const Kernel& self) { return self.state().options().boundscheck; })
      .def("add",
           [](const Kernel& self, std::string source, const std::string& entry,
              const std::string& signature) {
             self.specialize(std::move(source), entry, signature);
           })
      .def("launch", [](const Kernel& self, const LaunchConfig& config,
                        const nb::tuple& arguments) { launch(self, config, arguments, false); })
      .def("launch_exact",
           [](const Kernel& self, const LaunchConfig& config, const nb::tuple& arguments) {
             return launch(self, config, arguments, true);
           })
      .def("cache_info",
           [](const Kernel& self) {
             const Kernel::CacheInfo counts = self.cache_info();
             return nb::make_tuple(counts.compiled, counts.loaded);
           })
      .def("serialize_sources",
           [](const Kernel& self) {
             const std::string bytes = self.state().serialize_sources();
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("serialize",
           [](const Kernel& self) {
             const std::string bytes = without_gil([&] { return self.serialize(); });
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def_static("deserialize", [](const nb::bytes& bytes) {
        return Kernel::deserialize({bytes.c_str(), bytes.size()});
      });
}

nb::tuple describe(const detail::Parameter& parameter) {
  constexpr std::array kForms = {"number", "array", "pointer"};
  constexpr std::array kOrders = {"C", "F", "A"};
  constexpr std::array kModes = {"read", "write", "both"};
  return nb::make_tuple(
      to_numpy_dtype(parameter.dtype), kForms.at(static_cast<int>(parameter.form)), parameter.rank,
      kOrders.at(static_cast<int>(parameter.order)), kModes.at(static_cast<int>(parameter.mode)));
}

nb::tuple describe(const std::string& nesting, const std::vector<detail::Parameter>& parameters) {
  nb::list described;
  for (const detail::Parameter& parameter : parameters) described.append(describe(parameter));
  return nb::make_tuple(nesting, described);
}

nb::tuple parse_signature(const std::string& text) {
  const auto signature = detail::Signature::parse(text);
  nb::object result = nb::none();
  if (signature.declares_result) result = describe(signature.result_nesting, signature.results);
  return nb::make_tuple(result, describe(signature.nesting, signature.parameters));
}

nb::object empty_beside(const PyArray& source, nb::handle shape, nb::handle dtype,
                        DEVFERRY_PLACEMENT_PARAMETERS) {
  const ElementType type = ElementType::of(dtype);
  const Layout layout = Layout::compact(to_dims(shape, "shape"), type.core.itemsize());
  const Placement placement = to_placement(device, queue, allocator, kind);
  const Buffer& beside = source.core_buffer();
  const Array array = without_gil([&] {
    return detail::create_array(layout, type.core, detail::InitialBytes::Uninitialized, placement,
                                &beside);
  });
  return wrap(array, type.numpy);
}

/// The device that the keywords or `using` choose, or `None` if they name no device or queue.
nb::object named_device(DEVFERRY_PLACEMENT_PARAMETERS) {
  const Placement level = to_placement(device, queue, allocator, kind);
  if (!level.device && !level.queue) return nb::none();
  return nb::cast(without_gil([&] { return detail::resolve_device(level); }));
}

}  // namespace

void bind_kernel(nb::module_& module) {
  bind_launch_config(module);
  bind_state(module);
  bind_configured_kernel(module);
  module.def("parse_signature", parse_signature);
  module.def("dtype_name", [](nb::handle dtype) { return ElementType::of(dtype).core.name(); });
  module.def("empty_beside", empty_beside, nb::arg("source"), nb::arg("shape"), nb::arg("dtype"),
             nb::kw_only(), DEVFERRY_PLACEMENT_KEYWORDS);
  module.def("named_device", named_device, nb::kw_only(), DEVFERRY_PLACEMENT_KEYWORDS);
  module.def("is_masked", is_masked, nb::arg().none());
  module.def("may_overlap_itself", [](nb::handle array) {
    return detail::may_overlap_itself(import_array(array, "out").array.layout());
  });
  module.def("overlaps_partly", [](nb::handle a, nb::handle b) {
    return detail::overlaps_partly(import_array(a, "a").array, import_array(b, "b").array);
  });
}

}  // namespace devferry::python
