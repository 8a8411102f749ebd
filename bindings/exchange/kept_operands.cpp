#include "bindings/exchange/kept_operands.hpp"

#include <cstring>
#include <unordered_set>

#include "bindings/exchange/libraries/current_streams.hpp"
#include "runtime/memory.hpp"
#include "runtime/shared_ranges.hpp"

namespace devferry::python {

std::optional<KeptOperands::StorageWatch> KeptOperands::StorageWatch::of(
    const detail::Exporter& exporter) {
  const std::optional<ExportedTensor> exported = tensor_behind(exporter);
  if (!exported) return std::nullopt;
  constexpr int kHeaderWords = 2;  // The virtual table and the reference counts.
  const void* object = PyLong_AsVoidPtr(nb::object(exported->storage.attr("_cdata")).ptr());
  if (object == nullptr) throw nb::python_error();
  StorageWatch watch{.words = static_cast<const std::int64_t*>(object) + kHeaderWords,
                     .exporter = &exporter};
  std::memcpy(watch.seen.data(), watch.words, sizeof watch.seen);
  const bool is_as_expected = watch.seen.front() == exported->addresses.begin &&
                              watch.seen.back() == exported->addresses.size();
  return is_as_expected ? std::optional(watch) : std::nullopt;
}

KeptOperands::KeptOperands(std::span<const Buffer> written, std::span<const Buffer> read) {
  std::unordered_set<const void*> seen;
  nb::list tensors;
  const auto keep = [&](const Buffer& buffer, bool is_written) {
    if (!seen.insert(buffer.memory().get()).second) return;
    buffers_.push_back(buffer);
    if (buffer.memory()->region.sharers) with_sharers_.push_back(buffer);
    for (const auto& exporter : buffer.memory()->exporters) {
      if (!seen.insert(exporter.get()).second) continue;
      exporter->check_present();
      if (const std::optional<StorageWatch> watch = StorageWatch::of(*exporter)) {
        watches_.push_back(*watch);
      } else {
        unwatched_.push_back(exporter.get());
      }
      if (!is_written) continue;
      if (const std::optional<ExportedTensor> exported = tensor_behind(*exporter)) {
        tensors.append(exported->tensor);
      } else {
        written_others_.push_back(exporter.get());
      }
    }
  };
  for (const Buffer& buffer : written) keep(buffer, true);
  for (const Buffer& buffer : read) keep(buffer, false);
  written_tensors_ = nb::tuple(tensors);
}

void KeptOperands::before_use() const {
  for (const StorageWatch& watch : watches_) {
    if (std::memcmp(watch.words, watch.seen.data(), sizeof watch.seen) != 0) {
      watch.exporter->check_present();
    }
  }
  for (const detail::Exporter* exporter : unwatched_) exporter->check_present();
  follow_current_streams_of_each(detail::is_host_memory_listed ? buffers_ : with_sharers_);
}

void KeptOperands::note_write() const {
  if (written_tensors_.size() > 0) bump_versions(written_tensors_);
  for (const detail::Exporter* exporter : written_others_) exporter->note_write();
}

}  // namespace devferry::python
