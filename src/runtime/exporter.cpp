#include "runtime/exporter.hpp"

#include <utility>

#include "devferry/error.hpp"
#include "runtime/memory.hpp"

namespace devferry::detail {
namespace {

class ExporterOnStream final : public Exporter {
 public:
  explicit ExporterOnStream(std::shared_ptr<Stream> stream) : stream_(std::move(stream)) {}

  void follow(const std::shared_ptr<Fence>& fence) const override {
    if (try_stream_wait(fence)) return;
    try {
      fence->wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the fence's own queue reports it.
    }
  }

 private:
  bool try_stream_wait(const std::shared_ptr<Fence>& fence) const {
    try {
      return stream_ && stream_->wait(fence);
    } catch (const Error&) {
      return false;
    }
  }

  std::shared_ptr<Stream> stream_;
};

}  // namespace

std::shared_ptr<const Exporter> exporter_on(std::shared_ptr<Stream> stream) {
  return std::make_shared<ExporterOnStream>(std::move(stream));
}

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
