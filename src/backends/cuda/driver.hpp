#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

#include "backends/cuda/api.hpp"

namespace devferry::detail::cuda {

/// The initialized driver.
struct Driver : DriverApi {
  int version = 0;  ///< 13000 for CUDA 13.0.
  std::filesystem::path folder = {};

  /// The error code's name and meaning, with advice where there is any.
  std::string describe(int result) const;
};

/// Opens and initializes the driver on first use. Throws `DeviceError` with the remedy if that
/// fails.
const Driver& driver();

/// Whether the result means that a kernel has faulted, after which every call fails.
bool is_sticky(int result);

inline Address as_address(const void* pointer) { return reinterpret_cast<Address>(pointer); }

}  // namespace devferry::detail::cuda
