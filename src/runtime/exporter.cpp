#include "runtime/exporter.hpp"

#include <utility>

#include "runtime/memory.hpp"

namespace devferry::detail {

void add_exporter(const Buffer& imported, std::shared_ptr<const Exporter> exporter) {
  imported.memory()->exporters.push_back(std::move(exporter));
}

void check_present(const Buffer& buffer) {
  for (const auto& exporter : buffer.memory()->exporters) exporter->check_present();
}

void check_writable(const Buffer& buffer) {
  // A write to a read-only buffer is refused later, and an empty buffer is not written at all.
  if (buffer.readonly() || buffer.nbytes() == 0) return;
  for (const auto& exporter : buffer.memory()->exporters) exporter->check_writable(buffer);
}

void note_write(const Buffer& buffer) {
  for (const auto& exporter : buffer.memory()->exporters) exporter->note_write();
}

}  // namespace devferry::detail
