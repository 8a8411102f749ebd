#pragma once

#include <stdexcept>

namespace devferry {

/// The base class of errors that are not the caller's mistake. Bad arguments throw
/// `std::invalid_argument` or `std::out_of_range` instead, before anything is written.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A device is missing, or its driver reported a failure.
class DeviceError : public Error {
 public:
  using Error::Error;
};

/// Kernel source failed to compile.
class CompileError : public Error {
 public:
  using Error::Error;
};

/// Stored data is damaged, or of a format that this version cannot read.
class FormatError : public Error {
 public:
  using Error::Error;
};

/// An allocation failed, or exceeds what the device or pool allows.
class OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

/// An argument has the wrong element type. Python sees it as its own `TypeError`.
class TypeError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// Memory cannot be shared in the way that was asked for. Python sees it as its own `BufferError`.
class BufferError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

}  // namespace devferry
