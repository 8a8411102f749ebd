#include "bindings/exchange/kept_operands.hpp"

#include <cstring>
#include <stdexcept>

#include "bindings/common/objects.hpp"
#include "bindings/exchange/importing.hpp"
#include "bindings/exchange/libraries/current_streams.hpp"
#include "bindings/exchange/libraries/torch.hpp"
#include "runtime/memory.hpp"
#include "runtime/shared_ranges.hpp"

namespace devferry::python {

void KeptOperands::Check::run() const {
  try {
    exporter->check_present();
  } catch (const std::invalid_argument& moved) {
    fail<std::invalid_argument>("plan: pair ", pair, ": ", moved.what(), ", in a new plan");
  }
}

std::optional<KeptOperands::StorageWatch> KeptOperands::StorageWatch::of(const Check& check) {
  const std::optional<ExportedTensor> exported = tensor_behind(*check.exporter);
  if (!exported) return std::nullopt;
  constexpr int kHeaderWords = 2;  // The virtual table and the reference counts.
  const void* object = PyLong_AsVoidPtr(nb::object(exported->storage.attr("_cdata")).ptr());
  if (object == nullptr) throw nb::python_error();
  StorageWatch watch{.words = static_cast<const std::int64_t*>(object) + kHeaderWords,
                     .check = check};
  std::memcpy(watch.seen.data(), watch.words, sizeof watch.seen);
  const bool is_as_expected = watch.seen.front() == exported->addresses.begin &&
                              watch.seen.back() == exported->addresses.size();
  return is_as_expected ? std::optional(watch) : std::nullopt;
}

Array KeptOperands::add(nb::handle object, Role role, std::size_t pair) {
  if (!keeper_) {
    const nb::list views;
    keeper_ = keep_alive(views);
    views_ = views;
  }
  const bool is_written = role == Role::Destination;
  const nb::object view = to_view(object, import_array(object, is_written ? "dst" : "src"));
  const PyArray& array = *instance<PyArray>(view);
  const Buffer& memory = array.core_buffer();
  auto known = known_.find(memory.memory().get());
  if (known == known_.end()) {
    nb::borrow<nb::list>(views_).append(view);
    const Buffer buffer = detail::sub_buffer(memory, 0, memory.nbytes(), keeper_);
    known = known_.emplace(memory.memory().get(), Known{buffer}).first;
    keep(buffer, pair);
  }
  if (is_written && !known->second.is_written) {
    keep_as_written(known->second.buffer);
    known->second.is_written = true;
  }
  return {known->second.buffer, array.type.core, array.layout};
}

void KeptOperands::keep(const Buffer& buffer, std::size_t pair) {
  buffers_.push_back(buffer);
  if (buffer.memory()->region.sharers) with_sharers_.push_back(buffer);
  for (const auto& exporter : buffer.memory()->exporters) {
    const Check check{exporter.get(), pair};
    if (const std::optional<StorageWatch> watch = StorageWatch::of(check)) {
      watches_.push_back(*watch);
    } else {
      unwatched_.push_back(check);
    }
  }
}

void KeptOperands::keep_as_written(const Buffer& buffer) {
  detail::check_writable(buffer);
  for (const auto& exporter : buffer.memory()->exporters) {
    if (const std::optional<ExportedTensor> exported = tensor_behind(*exporter)) {
      nb::borrow<nb::list>(written_tensors_).append(exported->tensor);
    } else {
      written_others_.push_back(exporter.get());
    }
  }
}

void KeptOperands::finish() {
  known_ = {};
  written_tensors_ = nb::tuple(written_tensors_);
  for (const Buffer& buffer : buffers_) holders_at_rest_.push_back(buffer.memory().use_count());
}

void KeptOperands::use(detail::FunctionRef<void()> work) {
  for (const StorageWatch& watch : watches_) {
    if (std::memcmp(watch.words, watch.seen.data(), sizeof watch.seen) != 0) watch.check.run();
  }
  for (const Check& check : unwatched_) check.run();
  follow_current_streams_of_each(detail::is_host_memory_listed ? buffers_ : with_sharers_);
  ++uses_under_way_;
  try {
    work();
  } catch (...) {
    --uses_under_way_;
    note_write();  // Some of the copies may have been made.
    throw;
  }
  --uses_under_way_;
  note_write();
}

void KeptOperands::note_write() const {
  if (nb::len(written_tensors_) > 0) bump_versions(nb::borrow<nb::tuple>(written_tensors_));
  for (const detail::Exporter* exporter : written_others_) exporter->note_write();
}

int KeptOperands::traverse(visitproc visit, void* arg) const {
  Py_VISIT(written_tensors_.ptr());
  // Pending work also owns the reference to the views, and a call under way may add such work while
  // the collector is looking.
  if (uses_under_way_ > 0) return 0;
  for (std::size_t i = 0; i < buffers_.size(); ++i) {
    if (buffers_[i].memory().use_count() != holders_at_rest_[i]) return 0;
  }
  Py_VISIT(views_.ptr());
  return 0;
}

}  // namespace devferry::python
