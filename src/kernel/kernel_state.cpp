#include "kernel/kernel_state.hpp"

#include <algorithm>
#include <limits>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "devferry/error.hpp"
#include "kernel/disk_cache.hpp"
#include "kernel/source_scan.hpp"
#include "layout/dtype_text.hpp"
#include "layout/standard_types.hpp"
#include "runtime/device_state.hpp"
#include "runtime/registry.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

using std::invalid_argument;

std::shared_ptr<Function> find_loaded(const Specialization& specialization, const Device& device) {
  for (const auto& [owner, function] : specialization.functions) {
    if (&owner.state() == &device.state()) return function;
  }
  return nullptr;
}

bool is_plain_bytes(const Kernel::Argument& argument) {
  const Array* array = argument.array();
  return array != nullptr && array->layout().rank() == 1 && array->dtype().name() == "uint8";
}

bool has_name_in_signatures(const DType& dtype) {
  std::string_view name = dtype.name();
  return standard_type(dtype) != nullptr || take_record(name).has_value();
}

/// Loads the function `name` from a binary. Returns null if there is no binary or the driver
/// rejects it, so that the caller can fall back to compiling the source.
std::shared_ptr<Function> try_load(Context& context,
                                   const std::shared_ptr<const std::string>& bytes,
                                   const std::string& name) {
  if (!bytes) return nullptr;
  try {
    return context.load(*bytes)->function(name);
  } catch (const CompileError&) {
    return nullptr;
  }
}

void check_language_exists(const std::string& language) {
  if (language == "portable") return;
  const std::vector<std::string_view> known = kernel_languages();
  if (std::ranges::count(known, language) > 0) return;
  std::string choices = "'portable'";
  for (const std::string_view name : known) {
    choices += concat(name == known.back() ? " or '" : ", '", name, '\'');
  }
  fail<invalid_argument>("a kernel's language is ", choices, ", not '", language, "'");
}

}  // namespace

KernelState::KernelState(std::string name, Kernel::Options options)
    : name_(std::move(name)), options_(std::move(options)) {
  check_language_exists(options_.language);
}

Kernel::CacheInfo KernelState::cache_info() {
  const std::scoped_lock lock(mutex_);
  return counts_;
}

void KernelState::add(std::string source, const std::string& entry, std::string_view signature) {
  Signature parsed = Signature::parse(signature);
  if (!parsed.result_nesting.empty()) {
    fail<TypeError>("kernel '", entry, "' cannot have the signature '", signature,
                    "': a kernel returns void");
  }
  if (entry.empty() || !std::ranges::all_of(entry, is_word_character)) {
    fail<invalid_argument>("a kernel's name must be a C identifier, not '", entry, "'");
  }
  if (source.find('\0') != std::string::npos) {
    fail<invalid_argument>("the source of kernel '", entry, "' holds a NUL character");
  }
  if (!mentions(source, entry) && source.find('#') == std::string::npos) {
    fail<invalid_argument>("the source has no kernel named '", entry, "'");
  }
  check_parameter_list(source, entry, parsed, options_.boundscheck);

  const std::scoped_lock lock(mutex_);
  const bool is_known = std::ranges::any_of(specializations_, [&](const Specialization& known) {
    return known.source == source && known.name == entry &&
           to_string(known.signature) == to_string(parsed);
  });
  if (!is_known) specializations_.push_back({std::move(source), entry, std::move(parsed)});
}

Specialization* KernelState::exact_match(Arguments arguments, std::string_view nesting) {
  const std::scoped_lock lock(mutex_);
  for (Specialization& candidate : specializations_) {
    if (candidate.signature.nesting != nesting) continue;
    if (conversion_cost(candidate.signature, arguments) == 0) return &candidate;
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Array* array = arguments[i].array();
    if (array != nullptr && !has_name_in_signatures(array->dtype())) {
      const Signature call{.nesting = std::string(nesting)};
      fail<TypeError>("kernel '", name_, "' cannot take argument ", call.argument_number(i),
                      ", an array of ", array->dtype().name(),
                      "; pass a field or a view of numbers");
    }
  }
  return nullptr;
}

Specialization& KernelState::best_match(Arguments arguments, std::string_view nesting) {
  const std::scoped_lock lock(mutex_);
  Specialization* best = nullptr;
  int lowest = std::numeric_limits<int>::max();
  for (Specialization& candidate : specializations_) {
    if (candidate.signature.nesting != nesting) continue;
    const std::optional<int> cost = conversion_cost(candidate.signature, arguments);
    if (cost && *cost < lowest) {
      best = &candidate;
      lowest = *cost;
    }
  }
  if (best != nullptr) return *best;
  std::string accepted;
  for (const Specialization& candidate : specializations_) {
    accepted += concat(accepted.empty() ? "" : " or ", to_string(candidate.signature));
  }
  const auto is_flat = [](const Specialization& each) { return each.signature.nesting.empty(); };
  if (!nesting.empty() && std::ranges::all_of(specializations_, is_flat)) {
    const std::string_view before = nesting.substr(0, nesting.find_first_not_of("?, "));
    fail<TypeError>("kernel '", name_, "' is ", accepted, ", so argument ",
                    std::ranges::count(before, '?') + 1, " must be a number or an array");
  }
  fail<TypeError>("kernel '", name_, "' is ", accepted, ", but was called as ",
                  signature_of(arguments, nesting),
                  std::ranges::any_of(arguments, is_plain_bytes)
                      ? "; a buffer counts as uint8, so view it as an array of the right type"
                      : "");
}

std::shared_ptr<Function> KernelState::function(Specialization& specialization,
                                                const Device& device) {
  device.state().check_usable();
  {
    const std::scoped_lock lock(mutex_);
    if (std::shared_ptr<Function> loaded = find_loaded(specialization, device)) return loaded;
  }
  return build(specialization, device);
}

void KernelState::check_language(const Device& device) const {
  const Dialect* dialect = device.state().info().dialect;
  if (dialect == nullptr) {
    fail<DeviceError>("kernel '", name_, "' cannot run on ", device.spec(),
                      ", which takes no kernels");
  }
  const std::string& own = options_.language;
  if (own != "portable" && own != dialect->language) {
    fail<CompileError>("kernel '", name_, "' is written in the language '", own, "', which ",
                       device.spec(), " cannot run; put its arrays or queue on a device of '", own,
                       "'");
  }
}

std::shared_ptr<Function> KernelState::build(Specialization& specialization, const Device& device) {
  check_language(device);
  Context& context = device.state().context();
  const std::string target = context.binary_key();
  const BuildInput input = build_input(specialization, options_, *context.info().dialect);
  Binary binary{input.key(target), nullptr};
  {
    const std::scoped_lock lock(mutex_);
    const auto carried = specialization.binaries.find(target);
    if (carried != specialization.binaries.end() && carried->second.key == binary.key) {
      binary.bytes = carried->second.bytes;
    }
  }
  std::shared_ptr<Function> function = try_load(context, binary.bytes, specialization.name);
  const bool has_binaries = !target.empty();
  if (!function && has_binaries) {
    if (context.info().compiles_at_launch) binary.recompile_on = device;
    std::optional<std::string> cached = disk_cache::find(binary.key);
    binary.bytes = cached ? std::make_shared<const std::string>(*std::move(cached)) : nullptr;
    function = try_load(context, binary.bytes, specialization.name);
  }
  if (!function && context.info().checks_foreign_binaries && !context.can_compile()) {
    const auto carried = [&] {
      const std::scoped_lock lock(mutex_);
      return specialization.binaries;
    }();
    for (const auto& [other_target, other] : carried) {
      if (function || other.key != input.key(other_target)) continue;
      binary.bytes = other.bytes;
      function = try_load(context, binary.bytes, specialization.name);
    }
  }
  const bool compiles = !function;
  if (compiles) {
    try {
      binary.bytes =
          std::make_shared<const std::string>(context.compile(input.source, input.options));
      function = context.load(*binary.bytes)->function(specialization.name);
    } catch (const CompileError& error) {
      fail<CompileError>("cannot build kernel '", name_, "' for ", device.spec(), ": ",
                         error.what());
    }
    if (has_binaries) disk_cache::store(binary.key, *binary.bytes);
  }

  const std::scoped_lock lock(mutex_);
  ++(compiles ? counts_.compiled : counts_.loaded);
  if (std::shared_ptr<Function> existing = find_loaded(specialization, device)) return existing;
  if (has_binaries) specialization.binaries.insert_or_assign(target, std::move(binary));
  specialization.functions.emplace_back(device, function);
  return function;
}

void KernelState::refresh_binaries() {
  std::vector<std::pair<Specialization*, Device>> wanted;
  {
    const std::scoped_lock lock(mutex_);
    for (Specialization& specialization : specializations_) {
      for (auto& [target, binary] : specialization.binaries) {
        const std::optional<Device> device = std::exchange(binary.recompile_on, std::nullopt);
        if (device) wanted.emplace_back(&specialization, *device);
      }
    }
  }
  for (const auto& [specialization, device] : wanted) {
    try {
      Context& context = device.state().context();
      const std::string target = context.binary_key();
      const BuildInput input = build_input(*specialization, options_, *context.info().dialect);
      auto bytes = std::make_shared<std::string>(context.compile(input.source, input.options));
      const std::scoped_lock lock(mutex_);
      specialization->binaries.at(target).bytes = std::move(bytes);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first binary still works.
    }
  }
}

}  // namespace devferry::detail
