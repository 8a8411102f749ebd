#include "bindings/kernels/launching.hpp"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <vector>

#include "bindings/common/arguments.hpp"
#include "bindings/common/gil.hpp"
#include "bindings/exchange/protocols/dlpack.hpp"
#include "bindings/exchange/writing.hpp"
#include "bindings/kernels/kernel_arguments.hpp"
#include "kernel/launch.hpp"
#include "runtime/placing.hpp"

namespace devferry::python {
namespace {

using detail::KernelState;

/// The buffers borrowed from other libraries that a launch may write. Throws if one of them must
/// not be written.
std::vector<Buffer> exported_destinations(const detail::Signature& signature,
                                          detail::Arguments arguments) {
  std::vector<Buffer> destinations;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Array* array = arguments[i].array();
    if (array != nullptr && signature.parameters[i].mode != detail::Mode::Read &&
        !array->buffer().memory()->exporters.empty()) {
      detail::check_writable(array->buffer());
      destinations.push_back(array->buffer());
    }
  }
  return destinations;
}

}  // namespace

nb::object launch(const Kernel& kernel, const LaunchConfig& config, const nb::tuple& values,
                  bool exact, nb::handle stream) {
  const ImportingFor importing(config.queue);
  const KernelArguments converted(values);
  const detail::Arguments arguments = converted.leaves;
  const std::string& nesting = converted.nesting;
  const bool is_placed =
      config.queue || config.device || std::ranges::any_of(arguments, [](const auto& argument) {
        return argument.array() != nullptr && !argument.travels();
      });
  const std::optional<Placement> ambient =
      is_placed ? std::nullopt : std::optional(ambient_placement());

  KernelState& state = kernel.state();
  bool launched = false;
  std::vector<Buffer> written;
  const auto match_and_launch = [&] {
    auto* specialization =
        exact ? state.exact_match(arguments, nesting) : &state.best_match(arguments, nesting);
    if (specialization == nullptr) return;
    written = exported_destinations(specialization->signature, arguments);
    std::optional<LaunchConfig> placed;
    if (ambient) placed.emplace(config).device = detail::resolve_device(*ambient);
    detail::launch(state, *specialization, placed ? *placed : config, arguments);
    launched = true;
  };
  write_to_each(written, [&] { without_gil(match_and_launch); });
  if (launched && config.queue && std::ranges::any_of(arguments, &Kernel::Argument::travels) &&
      nb::hasattr(stream, "_waits_for_host_arrays")) {
    without_gil([&] { config.queue->synchronize(); });
  }
  return launched ? nb::none() : nb::cast(detail::signature_of(arguments, nesting));
}

}  // namespace devferry::python
