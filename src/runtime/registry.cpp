#include "runtime/registry.hpp"

#include <algorithm>
#include <charconv>
#include <list>
#include <map>
#include <optional>
#include <stdexcept>
#include <utility>

#include "devferry/error.hpp"
#include "runtime/device_state.hpp"
#include "runtime/queue_state.hpp"
#include "support/fork.hpp"
#include "support/text.hpp"

namespace devferry {
namespace detail {
namespace {

/// A back end and its devices, which are discovered on first use.
class Entry {
 public:
  explicit Entry(Backend backend) : backend_(std::move(backend)) {}

  const Backend& backend() const { return backend_; }
  const std::string& name() const { return backend_.name; }

  const std::vector<Device>& devices() {
    const std::scoped_lock lock(mutex_);
    if (!discovered_) {
      try {
        for (const std::shared_ptr<Context>& context : backend_.discover()) {
          // These live as long as the process, so their handles need no reference count.
          DeviceState& state = kept_.emplace_back(device_for(context)).state();
          devices_.emplace_back(std::shared_ptr<DeviceState>(std::shared_ptr<void>(), &state));
        }
      } catch (const Error& error) {
        failure_ = error.what();
      }
      discovered_ = true;
    }
    return devices_;
  }

  /// Why `devices()` is empty.
  const std::string& failure() const { return failure_; }

 private:
  Backend backend_;
  Mutex mutex_;
  bool discovered_ = false;
  std::vector<Device> kept_;
  std::vector<Device> devices_;
  std::string failure_;
};

struct Registry {
  Registry() {
    for (Backend& backend : builtin_backends()) entries.emplace_back(std::move(backend));
  }

  Mutex mutex;
  std::list<Entry> entries;
  std::map<const Context*, std::weak_ptr<DeviceState>> states;
};

// Never destroyed: drivers may already be gone when static destructors run.
Registry& registry() {
  static Registry& instance = *new Registry;
  return instance;
}

std::vector<Entry*> entries() {
  const std::scoped_lock lock(registry().mutex);
  std::vector<Entry*> all;
  for (Entry& entry : registry().entries) all.push_back(&entry);
  return all;
}

[[noreturn]] void report_missing(std::string_view spec, const std::string& reason) {
  std::string present;
  for (const Device& device : devices()) present += (present.empty() ? "" : ", ") + device.spec();
  fail<DeviceError>("device '", spec, "' is not available: ", reason, ". Present: ", present);
}

std::size_t parse_index(std::string_view spec) {
  const std::size_t colon = spec.find(':');
  if (colon == std::string_view::npos) return 0;
  std::size_t index = 0;
  const char* end = spec.data() + spec.size();
  const auto [stop, error] = std::from_chars(spec.data() + colon + 1, end, index);
  if (error != std::errc() || stop != end) {
    fail<std::invalid_argument>("'", spec, "' is not a device spec such as 'cpu' or 'opencl:0'");
  }
  return index;
}

Device find_device(std::string_view spec) {
  if (spec == "cpu") return cpu_device();
  const std::size_t index = parse_index(spec);
  const std::string_view backend = spec.substr(0, spec.find(':'));
  for (Entry* entry : entries()) {
    if (entry->name() != backend) continue;
    const std::vector<Device>& found = entry->devices();
    if (found.empty()) report_missing(spec, entry->failure());
    if (index >= found.size()) {
      report_missing(spec, concat("the last ", backend, " device has index ", found.size() - 1));
    }
    found[index].state().check_usable();
    return found[index];
  }
  report_missing(spec, concat("there is no back end named '", backend, "'"));
}

}  // namespace

void register_backend(Backend backend) {
  const std::scoped_lock lock(registry().mutex);
  registry().entries.emplace_back(std::move(backend));
}

const Device& cpu_device() {
  static const Device& cpu = entries().front()->devices().front();
  return cpu;
}

const std::vector<Device>& devices_of(std::string_view backend) {
  const Device first(backend);
  const std::vector<Entry*> all = entries();
  return (*std::ranges::find(all, first.backend(), &Entry::name))->devices();
}

Device first_gpu_or_cpu() {
  for (Entry* entry : entries()) {
    for (const Device& device : entry->devices()) {
      if (device.state().info().is_gpu && device.state().is_usable()) return device;
    }
  }
  return cpu_device();
}

std::optional<std::string> backend_of_dlpack_type(std::int32_t type) {
  for (const Entry* entry : entries()) {
    if (std::ranges::count(entry->backend().dlpack_types, type) > 0) return entry->name();
  }
  return std::nullopt;
}

std::vector<std::string_view> kernel_languages() {
  std::vector<std::string_view> languages;
  for (const Entry* entry : entries()) {
    const Dialect* dialect = entry->backend().dialect;
    if (dialect == nullptr || dialect->language.empty()) continue;
    if (std::ranges::count(languages, dialect->language) == 0)
      languages.push_back(dialect->language);
  }
  return languages;
}

Device device_for(const std::shared_ptr<Context>& context) {
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().states, [](const auto& known) { return known.second.expired(); });
  std::weak_ptr<DeviceState>& known = registry().states[context.get()];
  std::shared_ptr<DeviceState> state = known.lock();
  if (!state) known = state = std::make_shared<DeviceState>(context);
  return Device(std::move(state));
}

}  // namespace detail

Device::Device(std::string_view spec) : Device(detail::find_device(spec)) {}

void Device::trim() const {
  detail::release_ended_work();
  state_->trim();
}

const std::string& Device::spec() const { return state_->spec(); }
const std::string& Device::backend() const { return state_->info().backend; }
const std::string& Device::name() const { return state_->info().name; }
const std::vector<MemoryKind>& Device::kinds() const { return state_->info().kinds; }

std::vector<Device> devices() {
  std::vector<Device> all;
  for (detail::Entry* entry : detail::entries()) {
    for (const Device& device : entry->devices()) {
      if (device.state().is_usable()) all.push_back(device);
    }
  }
  return all;
}

std::string_view to_string(MemoryKind kind) {
  if (kind == MemoryKind::Device) return "device";
  return kind == MemoryKind::Shared ? "shared" : "host";
}

MemoryKind parse_memory_kind(std::string_view name) {
  for (const MemoryKind kind : {MemoryKind::Device, MemoryKind::Shared, MemoryKind::Host}) {
    if (to_string(kind) == name) return kind;
  }
  detail::fail<std::invalid_argument>("kind must be 'device', 'shared' or 'host', not '", name,
                                      "'");
}

}  // namespace devferry
