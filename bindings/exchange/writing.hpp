#pragma once

// Every call that writes to a user's object goes through here, so that the library that owns the
// object is notified.

#include <span>
#include <stdexcept>

#include "devferry/error.hpp"
#include "runtime/exporter.hpp"
#include "runtime/ordering.hpp"

namespace devferry::python {

/// Calls `write`, and then notifies the exporters of `destinations`, unless the call was rejected
/// before it wrote anything. `write` may add to `destinations`, and is responsible for calling
/// `check_writable` on them.
template <class Buffers, class Write>
void write_to_each(const Buffers& destinations, const Write& write) {
  const auto notify_exporters = [&] {
    for (const Buffer& destination : destinations) detail::note_write(destination);
  };
  try {
    write();
  } catch (const std::out_of_range&) {
    notify_exporters();  // A kernel ran, and may have written, before it hit a bad index.
    throw;
  } catch (const Error&) {
    // Work that failed halfway has either marked its destination as damaged, or left a pending task
    // that will.
    for (const Buffer& destination : destinations) {
      if (!detail::is_ready(detail::Access::whole(destination, detail::Mode::Read))) {
        detail::note_write(destination);
      }
    }
    throw;
  }
  notify_exporters();
}

template <class Write>
void write_to(const Buffer& destination, const Write& write) {
  detail::check_writable(destination);
  write_to_each(std::span(&destination, 1), write);
}

}  // namespace devferry::python
