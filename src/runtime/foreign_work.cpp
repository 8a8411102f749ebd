#include "runtime/foreign_work.hpp"

#include <algorithm>
#include <functional>
#include <utility>

#include "devferry/error.hpp"
#include "runtime/exporter.hpp"
#include "runtime/interruption.hpp"
#include "runtime/loan_records.hpp"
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

Sharers& sharers_of(const std::shared_ptr<Memory>& memory) { return *memory->region.sharers; }

/// The memory whose sharers bear on `accesses`: their own, and other buffers over the same bytes.
Memories shared_memory_of(std::span<const Access> accesses) {
  Memories shared;
  for (const Access& access : accesses) {
    if (access.memory->ignores_sharers) continue;
    if (access.memory->region.sharers) shared.push_back(access.memory);
    find_shared(access, shared);
  }
  std::ranges::sort(shared, {}, [](const auto& memory) { return &sharers_of(memory); });
  const auto share_sharers = [](const auto& one, const auto& other) {
    return one->region.sharers == other->region.sharers;
  };
  shared.erase(std::unique(shared.begin(), shared.end(), share_sharers), shared.end());
  return shared;
}

void refuse_any_capture(const Streams& streams) {
  for (const std::shared_ptr<Stream>& stream : streams) {
    if (stream && stream->is_capturing()) refuse_capture();
  }
}

/// The streams to order a use of `shared` with, apart from `own`.
Streams streams_of(const Memories& shared, const Stream* own = nullptr) {
  const auto gather = [&](auto streams_in) {
    Streams streams;
    for (const std::shared_ptr<Memory>& memory : shared) {
      if (!sharers_of(memory).has_work()) continue;
      for (auto& stream : streams_in(sharers_of(memory))) include(streams, std::move(stream), own);
    }
    return streams;
  };
  const auto has_streams_to_retire = [](const std::shared_ptr<Memory>& memory) {
    return sharers_of(memory).has_work() && !sharers_of(memory).is_on_loan();
  };
  // Retiring them records fences, which may spoil the capture of another operand's stream.
  if (std::ranges::any_of(shared, has_streams_to_retire)) {
    refuse_any_capture(gather(std::mem_fn(&Sharers::followed)));
  }
  return gather(std::mem_fn(&Sharers::streams));
}

/// Fences for the work so far on `streams`, and on the streams that `shared` has retired.
Fences record_on(const Streams& streams, const Memories& shared) {
  // Check them all first, because a fence in one stream may spoil another's capture.
  refuse_any_capture(streams);
  Fences fences;
  for (const std::shared_ptr<Stream>& stream : streams) {
    if (stream) fences.push_back(stream->record());
  }
  for (const std::shared_ptr<Memory>& memory : shared) {
    const Fences retired = sharers_of(memory).pending_fences();
    fences.insert(fences.end(), retired.begin(), retired.end());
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
  follow(buffer, std::move(stream));
}

void follow(const Buffer& buffer, std::shared_ptr<Stream> stream) {
  const void* identity = identity_of(stream);
  if (sharers_of(buffer.memory()).follow(std::move(stream))) {
    list_as_shared(buffer.memory(), identity);
  }
}

std::shared_ptr<const void> lend(const Buffer& buffer, const Streams& streams) {
  const Memory& memory = *buffer.memory();
  if (!memory.region.sharers) return nullptr;
  const bool may_outlast_it = memory.is_imported && address_of(buffer) != nullptr;
  const Buffer lent = may_outlast_it ? Buffer(loan_record_for(memory)) : buffer;
  Sharers& sharers = sharers_of(lent.memory());
  sharers.begin_loan();
  std::shared_ptr<const void> loan(&sharers,
                                   [lent](const void*) { sharers_of(lent.memory()).end_loan(); });
  for (const std::shared_ptr<Stream>& stream : streams) follow(lent, stream);
  return loan;
}

std::vector<Buffer> find_on_loan(const Buffer& buffer) {
  const Memory& memory = *buffer.memory();
  if (memory.region.sharers && memory.region.sharers->is_on_loan()) return {buffer};
  if (!may_be_shared(memory, range_of(memory))) return {};
  Memories shared;
  find_shared(Access::whole(buffer, Mode::Read), shared);
  std::vector<Buffer> lent;
  for (std::shared_ptr<Memory>& other : shared) {
    if (sharers_of(other).is_on_loan()) lent.emplace_back(std::move(other));
  }
  return lent;
}

std::byte* expose_to_host(const Buffer& buffer) {
  const Region& region = buffer.memory()->region;
  if (region.sharers) region.sharers->expose(Exposure::Limited);
  return region.start.address;
}

bool may_have_foreign_work(const Memory& memory) {
  if (memory.ignores_sharers) return false;
  if (!memory.region.sharers && !is_host_memory_listed) return false;
  if (const Sharers* sharers = memory.region.sharers.get()) {
    if (sharers->has_work() || sharers->is_on_loan()) return true;
    if (sharers->default_stream() && sharers->exposure() != Exposure::Private) return true;
  }
  return may_be_shared(memory, range_of(memory));
}

bool needs_foreign_ordering(const Access& access) {
  const Sharers* sharers = access.memory->region.sharers.get();
  return (sharers != nullptr && sharers->has_work()) ||
         (!access.memory->ignores_sharers && may_be_shared(*access.memory, access.range));
}

void finish_foreign_work(std::span<const Access> accesses, Use use) {
  const Memories shared = shared_memory_of(accesses);
  Streams streams = streams_of(shared);
  for (const std::shared_ptr<Memory>& memory : shared) {
    if (needs_default_stream(*memory, use)) include(streams, sharers_of(memory).default_stream());
  }
  for (const std::shared_ptr<Fence>& fence : record_on(streams, shared)) wait_interruptibly(*fence);
}

Buffer without_sharers(const Buffer& buffer) {
  if (!buffer.memory()->region.sharers && !may_have_foreign_work(*buffer.memory())) return buffer;
  Buffer alias = sub_buffer(buffer, 0, buffer.nbytes());
  alias.memory()->region.sharers = nullptr;
  alias.memory()->ignores_sharers = true;
  return alias;
}

void order_after_foreign_work(const Access& access, Stream& consumer) {
  const Memories shared = shared_memory_of({&access, 1});
  if (std::ranges::any_of(shared, &Sharers::follows_every_stream, sharers_of) &&
      consumer.is_capturing()) {
    refuse_capture();
  }
  Streams streams = streams_of(shared, &consumer);
  for (const std::shared_ptr<Memory>& memory : shared) {
    const Sharers& sharers = sharers_of(memory);
    if (sharers.exposure() == Exposure::Raw) include(streams, sharers.default_stream(), &consumer);
  }
  for (const std::shared_ptr<Fence>& fence : record_on(streams, shared)) {
    if (consumer.is_capturing() || !try_stream_wait(&consumer, fence)) wait_interruptibly(*fence);
  }
}

ForeignWork::ForeignWork(std::span<const Access> accesses, const Stream& own) {
  for (const Access& access : accesses) {
    if (needs_foreign_ordering(access)) operands_.push_back(access.memory);
  }
  if (operands_.empty()) return;
  shared_ = shared_memory_of(accesses);
  streams_ = streams_of(shared_, &own);
}

Fences ForeignWork::record() const { return record_on(streams_, shared_); }

void ForeignWork::hold_back(const std::shared_ptr<Fence>& fence) const {
  for (const std::shared_ptr<Stream>& stream : streams_) {
    if (fence && !try_stream_wait(stream.get(), fence)) wait_ignoring_failure(*fence);
  }
  for (const std::shared_ptr<Memory>& memory : operands_) {
    for (const auto& exporter : memory->exporters) exporter->note_held_back();
  }
}

}  // namespace devferry::detail
