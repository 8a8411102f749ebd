#pragma once

// Every call that writes to a user's object goes through here, so that its library hears of it.

#include <span>
#include <stdexcept>

#include "devferry/error.hpp"
#include "runtime/exporter.hpp"

namespace devferry::python {

/// Calls `write`, and then tells the exporters of `destinations`, unless the call was refused for
/// its arguments. `write` may add to `destinations`.
template <class Buffers, class Write>
void write_to_each(const Buffers& destinations, const Write& write) {
  const auto tell = [&] {
    for (const Buffer& destination : destinations) detail::note_write(destination);
  };
  try {
    write();
  } catch (const std::invalid_argument&) {
    throw;
  } catch (const CompileError&) {
    throw;
  } catch (const std::exception&) {
    tell();
    throw;
  }
  tell();
}

template <class Write>
void write_to(const Buffer& destination, const Write& write) {
  write_to_each(std::span(&destination, 1), write);
}

}  // namespace devferry::python
