#pragma once

// The binary layout of DLPack 1.x. Its devices are in `runtime/dlpack_rules.hpp`.

#include <array>
#include <cstdint>

#include "runtime/dlpack_rules.hpp"

namespace devferry::detail::dlpack {

inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr std::uint32_t kMinorVersion = 1;

inline constexpr std::uint64_t kReadOnly = 1;
inline constexpr std::uint64_t kCopied = 2;

struct DataType {
  std::uint8_t code = 0;
  std::uint8_t bits = 0;
  std::uint16_t lanes = 1;

  friend bool operator==(const DataType&, const DataType&) = default;
};

struct Tensor {
  void* data = nullptr;  ///< For OpenCL, a `cl_mem`.
  DeviceId device;
  std::int32_t ndim = 0;
  DataType dtype;
  std::int64_t* shape = nullptr;
  std::int64_t* strides = nullptr;  ///< In elements. Null means C order.
  std::uint64_t byte_offset = 0;
};

struct LegacyTensor {
  static constexpr const char* kName = "dltensor";
  static constexpr const char* kUsedName = "used_dltensor";

  Tensor tensor;
  void* context = nullptr;
  void (*deleter)(LegacyTensor*) = nullptr;
};

struct VersionedTensor {
  static constexpr const char* kName = "dltensor_versioned";
  static constexpr const char* kUsedName = "used_dltensor_versioned";

  std::uint32_t major = kMajorVersion;
  std::uint32_t minor = kMinorVersion;
  void* context = nullptr;
  void (*deleter)(VersionedTensor*) = nullptr;
  std::uint64_t flags = 0;
  Tensor tensor;
};

/// `DLPackExchangeAPI` of DLPack 1.3: functions that reach a Python library's arrays without a call
/// into Python. Only one is used.
struct ExchangeTable {
  static constexpr const char* kName = "dlpack_exchange_api";

  std::uint32_t major = 0;
  std::uint32_t minor = 0;
  const void* older_table = nullptr;
  std::array<void (*)(), 3> unused = {};
  /// Returns 0 on success, and sets a Python error otherwise. `out` is valid until the object
  /// changes. The function pointer may be null.
  int (*describe)(void* object, Tensor* out) = nullptr;
};

}  // namespace devferry::detail::dlpack
