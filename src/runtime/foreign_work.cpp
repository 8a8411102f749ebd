#include "runtime/foreign_work.hpp"

#include <algorithm>
#include <utility>

#include "devferry/error.hpp"
#include "runtime/exporter.hpp"
#include "runtime/interruption.hpp"
#include "runtime/sharers.hpp"

namespace devferry::detail {
namespace {

/// Appends `stream` unless `streams` has it already, or it is `except`.
void include(Streams& streams, std::shared_ptr<Stream> stream, const Stream* except = nullptr) {
  if (except != nullptr && identity_of(stream) == except->identity()) return;
  if (std::ranges::count(streams, identity_of(stream), identity_of) == 0) {
    streams.push_back(std::move(stream));
  }
}

void append(Fences& fences, const Fences& more) {
  fences.insert(fences.end(), more.begin(), more.end());
}

Fences record_on(const Streams& streams) {
  // Check them all first, because a fence in one stream may spoil another's capture.
  for (const std::shared_ptr<Stream>& stream : streams) {
    if (stream && stream->is_capturing()) refuse_capture();
  }
  Fences fences;
  for (const std::shared_ptr<Stream>& stream : streams) {
    if (stream) fences.push_back(stream->record());
  }
  return fences;
}

bool needs_default_stream(const Memory& memory, Use use) {
  const Sharers& sharers = *memory.region.sharers;
  if (!sharers.default_stream()) return false;
  if (sharers.exposure() == Exposure::Raw || sharers.is_on_loan()) return true;
  // Private pinned memory is left out, so that a thread can fill it while the GPU has a backlog.
  return use == Use::BlockingCall && (sharers.exposure() != Exposure::Private ||
                                      memory.region.start.residence != Residence::Pinned);
}

bool try_stream_wait(Stream* stream, const std::shared_ptr<Fence>& fence) {
  try {
    if (stream == nullptr || !stream->can_wait(*fence)) return false;
    stream->wait(fence);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

void share_for_good(const Buffer& buffer, std::shared_ptr<Stream> stream) {
  if (buffer.nbytes() == 0) return;
  std::shared_ptr<Sharers>& sharers = buffer.memory()->region.sharers;
  if (!sharers) sharers = std::make_shared<Sharers>(CommonStreams{});
  sharers->begin_loan();
  sharers->follow(std::move(stream));
}

std::shared_ptr<const void> lend(const Buffer& buffer, const Streams& streams) {
  const std::shared_ptr<Sharers>& sharers = buffer.memory()->region.sharers;
  if (!sharers) return nullptr;
  sharers->begin_loan();
  std::shared_ptr<const void> loan(sharers.get(), [sharers](const void*) { sharers->end_loan(); });
  for (const std::shared_ptr<Stream>& stream : streams) sharers->follow(stream);
  return loan;
}

std::byte* expose_to_host(const Buffer& buffer) {
  const Region& region = buffer.memory()->region;
  if (region.sharers) region.sharers->expose(Exposure::Limited);
  return region.start.address;
}

bool may_have_foreign_work(const Memory& memory) {
  const Sharers* sharers = memory.region.sharers.get();
  return sharers != nullptr &&
         (sharers->has_work() || sharers->is_on_loan() ||
          (sharers->default_stream() && sharers->exposure() != Exposure::Private));
}

void finish_foreign_work(std::span<const Access> accesses, Use use) {
  Streams streams;
  Fences fences;
  for (const Access& access : accesses) {
    Sharers* sharers = access.memory->region.sharers.get();
    if (sharers == nullptr) continue;
    if (needs_default_stream(*access.memory, use)) include(streams, sharers->default_stream());
    if (!sharers->has_work()) continue;
    for (std::shared_ptr<Stream>& stream : sharers->streams()) include(streams, std::move(stream));
    append(fences, sharers->pending_fences());
  }
  append(fences, record_on(streams));
  for (const std::shared_ptr<Fence>& fence : fences) wait_interruptibly(*fence);
}

Buffer without_sharers(const Buffer& buffer) {
  if (!buffer.memory()->region.sharers) return buffer;
  Buffer alias = sub_buffer(buffer, 0, buffer.nbytes());
  alias.memory()->region.sharers = nullptr;
  return alias;
}

void order_after_foreign_work(const Access& access, Stream& consumer) {
  Sharers* sharers = access.memory->region.sharers.get();
  if (sharers == nullptr) return;
  Streams streams;
  for (std::shared_ptr<Stream>& stream : sharers->streams()) {
    include(streams, std::move(stream), &consumer);
  }
  if (sharers->exposure() == Exposure::Raw) include(streams, sharers->default_stream(), &consumer);
  Fences fences = sharers->pending_fences();
  append(fences, record_on(streams));
  for (const std::shared_ptr<Fence>& fence : fences) {
    if (consumer.is_capturing() || !try_stream_wait(&consumer, fence)) wait_interruptibly(*fence);
  }
}

ForeignWork::ForeignWork(std::span<const Access> accesses, const Stream& own) {
  for (const Access& access : accesses) {
    Sharers* sharers = access.memory->region.sharers.get();
    if (sharers == nullptr || !sharers->has_work()) continue;
    operands_.push_back(access.memory);
    for (std::shared_ptr<Stream>& stream : sharers->streams()) {
      include(streams_, std::move(stream), &own);
    }
  }
}

Fences ForeignWork::record() const {
  Fences fences = record_on(streams_);
  for (const std::shared_ptr<Memory>& memory : operands_) {
    append(fences, memory->region.sharers->pending_fences());
  }
  return fences;
}

void ForeignWork::hold_back(const std::shared_ptr<Fence>& fence) const {
  for (const std::shared_ptr<Stream>& stream : streams_) {
    if (!fence || try_stream_wait(stream.get(), fence)) continue;
    try {
      fence->wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the fence's own queue reports it.
    }
  }
  for (const std::shared_ptr<Memory>& memory : operands_) {
    for (const auto& exporter : memory->exporters) exporter->note_held_back();
  }
}

}  // namespace devferry::detail
