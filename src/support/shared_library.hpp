#pragma once

#include <string>
#include <vector>

namespace devferry::detail {

/// A vendor library, opened at run time. It is never closed, because drivers leave threads behind.
class SharedLibrary {
 public:
  /// Opens the first of `candidates` that loads. Throws `DeviceError` with the loader's reason and
  /// `remedy` if none does.
  SharedLibrary(const std::vector<std::string>& candidates, const std::string& remedy);

  /// Null if the library lacks the symbol.
  template <class Signature>
  Signature* find(const char* symbol) const {
    return reinterpret_cast<Signature*>(address_of(symbol, false));
  }

  /// Throws `DeviceError` if the library lacks the symbol.
  template <class Signature>
  Signature* get(const char* symbol) const {
    return reinterpret_cast<Signature*>(address_of(symbol, true));
  }

 private:
  void* address_of(const char* symbol, bool required) const;

  void* handle_ = nullptr;
  std::string name_;
};

}  // namespace devferry::detail
