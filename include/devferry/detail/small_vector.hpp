#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <initializer_list>
#include <span>
#include <type_traits>
#include <vector>

namespace devferry::detail {

/// A vector that holds up to `Inline` elements without allocating. Allocation would otherwise be
/// most of the cost of describing a small copy.
template <class T, std::size_t Inline>
  requires std::is_trivially_copyable_v<T>
class SmallVector {
 public:
  using value_type = T;
  using iterator = T*;
  using const_iterator = const T*;

  SmallVector() = default;
  SmallVector(std::initializer_list<T> values)
      : SmallVector(std::span<const T>(values.begin(), values.size())) {}
  explicit SmallVector(std::span<const T> values) {
    for (const T& value : values) push_back(value);
  }
  explicit SmallVector(std::size_t count, T value = {}) {
    for (std::size_t i = 0; i < count; ++i) push_back(value);
  }

  std::size_t size() const { return spilled_.empty() ? inline_size_ : spilled_.size(); }
  bool empty() const { return size() == 0; }
  T* data() { return spilled_.empty() ? inline_.data() : spilled_.data(); }
  const T* data() const { return spilled_.empty() ? inline_.data() : spilled_.data(); }
  T* begin() { return data(); }
  T* end() { return data() + size(); }
  const T* begin() const { return data(); }
  const T* end() const { return data() + size(); }
  T& operator[](std::size_t index) { return data()[index]; }
  const T& operator[](std::size_t index) const { return data()[index]; }
  T& front() { return *begin(); }
  const T& front() const { return *begin(); }
  T& back() { return *(end() - 1); }
  const T& back() const { return *(end() - 1); }

  void push_back(T value) {
    if (spilled_.empty()) {
      if (inline_size_ < Inline) {
        inline_[inline_size_++] = value;
        return;
      }
      spilled_.assign(inline_.begin(), inline_.end());
      inline_size_ = 0;
    }
    spilled_.push_back(value);
  }

  void pop_back() {
    if (spilled_.empty()) {
      --inline_size_;
    } else {
      spilled_.pop_back();
    }
  }

  void erase(T* position) {
    std::move(position + 1, end(), position);
    pop_back();
  }

  friend bool operator==(const SmallVector& a, const SmallVector& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  std::array<T, Inline> inline_{};
  std::size_t inline_size_ = 0;
  std::vector<T> spilled_;  // Empty while the elements are inline. Otherwise it holds all of them.
};

}  // namespace devferry::detail
