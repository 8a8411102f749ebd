#pragma once

// Builds host programs with the system's C compiler: `CC`, or else `cc`, `gcc` or `clang`.

#include <cstdint>
#include <span>
#include <string>

namespace devferry::detail::cpu {

/// The most stack that any one function of a compiled program may use.
inline constexpr std::int64_t kMaxFrameBytes = std::int64_t{96} * 1024;

bool has_compiler();

/// Names the instruction set that programs are built for. It does not name the compiler, so that a
/// machine without one can still load them.
std::string instruction_set();

/// Compiles `source` and returns the bytes of a shared library. Throws `CompileError` with the
/// compiler's log, or with any other cause of failure.
std::string compile(const std::string& source, std::span<const std::string> options);

}  // namespace devferry::detail::cpu
