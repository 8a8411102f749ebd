#pragma once

#include <complex>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "devferry/array.hpp"
#include "devferry/device.hpp"
#include "devferry/layout.hpp"
#include "devferry/queue.hpp"

namespace devferry {

namespace detail {
class KernelState;
}

/// How many threads run a kernel, and when.
struct LaunchConfig {
  Dims grid = {1};   ///< Blocks along one to three axes.
  Dims block = {1};  ///< Threads of each block along one to three axes.
  /// With a queue the launch is enqueued, and the queue's device runs it.
  std::optional<Queue> queue = std::nullopt;
  /// The device to run on if no array or queue determines one. If unset, the default device is
  /// used.
  std::optional<Device> device = std::nullopt;
  /// If set, replaces `grid` and `block`: at least this many threads run, along one axis.
  std::optional<std::int64_t> threads = std::nullopt;
  /// The size of each block's dynamic shared memory, up to 48 KiB.
  std::int64_t shared_bytes = 0;
};

/// A kernel: source code with typed parameters, and the binaries compiled from it. It is compiled
/// for each kind of device on first use, unless it already has that binary or finds it in the disk
/// cache. A cheap, thread-safe handle.
class Kernel {
 public:
  struct Options {
    /// "portable", which runs on every back end, "cuda" or "opencl".
    std::string language = "portable";
    std::vector<std::string> compiler_options = {};
    /// If true, the entry point's parameter list must end with `DV_FAULT_PARAMETER`, and a launch
    /// in which a `dv_in_bounds` check failed throws `std::out_of_range`.
    bool boundscheck = false;
  };

  /// How many programs this process has compiled from source, and how many it has loaded from a
  /// binary.
  struct CacheInfo {
    std::int64_t compiled = 0;
    std::int64_t loaded = 0;
  };

  /// An array or a number.
  class Argument {
   public:
    /// `letter` is NumPy's kind: one of "biufc". It is 'E' for `bfloat16`.
    struct Number {
      char letter = 'i';
      std::int64_t itemsize = 0;
      std::variant<std::int64_t, std::uint64_t, std::complex<double>> value = {};
    };

    Argument(Array array) : value_(std::move(array)) {}
    Argument(Number number) : value_(number) {}

    template <class T>
      requires std::is_arithmetic_v<T>
    Argument(T number) : value_(describe(number)) {}

    template <class T>
    Argument(std::complex<T> number)
        : value_(Number{'c', sizeof number, std::complex<double>(number)}) {}

    /// An array in host memory that is copied to the kernel's device and back. It does not affect
    /// the choice of that device.
    static Argument from_host(Array array) {
      Argument argument(std::move(array));
      argument.travels_ = true;
      return argument;
    }

    const Array* array() const { return std::get_if<Array>(&value_); }
    const Number* number() const { return std::get_if<Number>(&value_); }
    bool travels() const { return travels_; }

   private:
    template <class T>
    static Number describe(T number) {
      if constexpr (std::is_floating_point_v<T>) {
        return {'f', sizeof(T), std::complex<double>(number)};
      } else if constexpr (std::is_signed_v<T>) {
        return {'i', sizeof(T), std::int64_t{number}};
      } else {
        return {std::is_same_v<T, bool> ? 'b' : 'u', sizeof(T), std::uint64_t{number}};
      }
    }

    std::variant<Array, Number> value_;
    bool travels_ = false;
  };

  /// `name` is the entry point in `source`, and `signature` its parameters, as in
  /// "void(const float32[:, ::1], float32*, int64)". Compiles nothing. Throws
  /// `std::invalid_argument` for a malformed signature, or one that the source contradicts.
  Kernel(std::string source, const std::string& name, std::string_view signature);
  Kernel(std::string source, const std::string& name, std::string_view signature, Options options);

  /// Adds an entry point for other parameter types. A launch uses the entry point that best matches
  /// its arguments.
  void specialize(std::string source, const std::string& name, std::string_view signature) const;

  /// Runs the kernel on the device that holds the arrays. Without a queue, it blocks until the
  /// kernel has finished. Before anything runs, it throws `TypeError` if no signature matches, and
  /// `std::invalid_argument` for any other bad argument or size. A failed build throws
  /// `CompileError` with the build log.
  void launch(const LaunchConfig& config, std::span<const Argument> arguments) const;
  void launch(const LaunchConfig& config, std::initializer_list<Argument> arguments) const {
    launch(config, std::span(arguments.begin(), arguments.size()));
  }

  const std::string& name() const;
  CacheInfo cache_info() const;

  /// Serializes the source of every specialization, with all the binaries that it has received or
  /// built.
  std::string serialize() const;

  /// Restores a serialized kernel without touching any device. A damaged binary is dropped. Other
  /// damage, or a newer format, throws `FormatError`. Launching the result runs the stored code, so
  /// `bytes` must come from a trusted source.
  static Kernel deserialize(std::string_view bytes);

  // For devferry's own use.
  explicit Kernel(std::shared_ptr<detail::KernelState> state) : state_(std::move(state)) {}
  detail::KernelState& state() const { return *state_; }

 private:
  std::shared_ptr<detail::KernelState> state_;
};

}  // namespace devferry
