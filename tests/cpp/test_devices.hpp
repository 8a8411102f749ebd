#pragma once

#include <cstdint>
#include <cstdlib>
#include <span>
#include <string>
#include <vector>

#include "delayed_backend.hpp"
#include "devferry/devferry.hpp"

namespace devferry::testing {

using Bytes = std::vector<std::uint8_t>;

/// The devices to test. Both OpenCL devices are PoCL, and opencl:1 has its shared-host-memory
/// shortcuts switched off. A missing device fails its tests.
inline const std::vector<std::string> kDeviceSpecs = [] {
  setenv("POCL_DEVICES", "pthread pthread", 1);
  setenv("DEVFERRY_OPENCL_DISCRETE", "1", 1);
  register_delayed_backend();
  if (std::getenv("DEVFERRY_TEST_WITHOUT_OPENCL") != nullptr) {
    return std::vector<std::string>{"cpu", "delayed:0"};
  }
  return std::vector<std::string>{"cpu", "opencl:0", "opencl:1", "delayed:0"};
}();

inline Buffer wrap(Bytes& bytes) { return Buffer::wrap(std::as_writable_bytes(std::span(bytes))); }

inline Buffer upload(Bytes bytes, const Placement& placement) {
  return clone(wrap(bytes), placement);
}

inline Bytes download(const Buffer& buffer) {
  Bytes bytes(buffer.nbytes());
  copy(wrap(bytes), buffer);
  return bytes;
}

/// Pseudo-random bytes, so that neighbouring bytes and different seeds give different values.
inline Bytes pattern(std::int64_t nbytes, std::uint32_t seed) {
  Bytes bytes(nbytes);
  for (std::uint8_t& byte : bytes) {
    seed = (seed * 1664525) + 1013904223;
    byte = seed >> 24;
  }
  return bytes;
}

}  // namespace devferry::testing
