#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace devferry {

namespace detail {
class DeviceState;
}

enum class MemoryKind : std::uint8_t {
  Device,  ///< The device's own memory.
  Shared,  ///< One address for host and device: SVM, USM shared or CUDA managed memory.
  Host,    ///< Pinned host memory.
};

/// "device", "shared" or "host".
std::string_view to_string(MemoryKind kind);

/// The inverse of `to_string`. Throws `std::invalid_argument` for another name.
MemoryKind parse_memory_kind(std::string_view name);

/// A place where memory lives and work runs. A cheap handle; handles are equal when they name the
/// same physical device of the same back end.
class Device {
 public:
  /// `spec` is "cpu", "opencl" or "opencl:1", for example. Opens that back end's driver on first
  /// use. Throws `DeviceError` with the reason if there is no such device.
  explicit Device(std::string_view spec);

  const std::string& spec() const;
  const std::string& backend() const;
  const std::string& name() const;
  const std::vector<MemoryKind>& kinds() const;

  /// Returns to the driver the memory that this device keeps for reuse, so that other libraries can
  /// have it: staging, and on CUDA freed blocks. Pools are not affected.
  void trim() const;

  friend bool operator==(const Device& a, const Device& b) { return a.spec() == b.spec(); }

  // For devferry's own use.
  explicit Device(std::shared_ptr<detail::DeviceState> state) : state_(std::move(state)) {}
  detail::DeviceState& state() const { return *state_; }

 private:
  std::shared_ptr<detail::DeviceState> state_;
};

/// Every usable device, `cpu` first. Opens every driver that is installed.
std::vector<Device> devices();

}  // namespace devferry

template <>
struct std::hash<devferry::Device> {
  std::size_t operator()(const devferry::Device& device) const {
    return std::hash<std::string>()(device.spec());
  }
};
