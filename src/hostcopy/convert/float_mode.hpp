#pragma once

#include <cstdint>

namespace devferry::detail::hostcopy {

/// While it lives, this thread rounds to nearest, keeps subnormals and traps no floating-point
/// exception. Other libraries change these, as `torch.set_flush_denormal` does.
class DefaultFloatMode {
 public:
  /// Does nothing unless `needed`, because reading the mode takes some twenty cycles.
  explicit DefaultFloatMode(bool needed) : saved_(needed ? read() : kDefault) {
    if (differs()) write(kDefault);
  }
  ~DefaultFloatMode() {
    if (differs()) write(saved_);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
#ifdef __x86_64__
  using Register = std::uint32_t;  // MXCSR
  static constexpr Register kDefault = 0x1f80;
  static constexpr Register kStatusFlags = 0x3f;
  static Register read() { return __builtin_ia32_stmxcsr(); }
  static void write(Register mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
  using Register = std::uint64_t;  // FPCR
  static constexpr Register kDefault = 0;
  static constexpr Register kStatusFlags = 0;
  static Register read() {
    Register mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(Register mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  using Register = int;  // On other processors the mode is left alone.
  static constexpr Register kDefault = 0;
  static constexpr Register kStatusFlags = 0;
  static Register read() { return kDefault; }
  static void write(Register /*mode*/) {}
#endif

  bool differs() const { return (saved_ & ~kStatusFlags) != kDefault; }

  Register saved_;
};

}  // namespace devferry::detail::hostcopy
