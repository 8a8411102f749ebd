#include "backends/sycl/stream.hpp"

#include <utility>

#include "backends/sycl/program.hpp"
#include "support/fork.hpp"

namespace devferry::detail::sycl {
namespace {

class EventFence final : public Fence {
 public:
  EventFence(EventHandle event, ContextHandle context)
      : event_(std::move(event)), context_(std::move(context)) {}

  EventRef event() const { return event_.get(); }
  ContextRef context() const { return context_.get(); }

  bool done() override {
    const Enum status = api().DPCTLEvent_GetCommandExecutionStatus(event());
    if (status == kUnknownStatus) report_failure("an enqueued command");
    return status == kComplete;
  }

  // dpctl's wait swallows errors, so only the event's status can reveal a failure.
  void wait() override {
    api().DPCTLEvent_Wait(event());
    done();
  }

 private:
  EventHandle event_;
  ContextHandle context_;
};

class SyclStream : public Stream {
 public:
  SyclStream(ContextHandle context, QueueHandle queue, bool is_borrowed)
      : context_(std::move(context)),
        queue_(std::move(queue)),
        is_borrowed_(is_borrowed),
        is_in_order_(api().DPCTLQueue_IsInOrder(queue_.get())) {}

  void transfer(const Transfer& transfer) override {
    submit("a copy", api().DPCTLQueue_Memcpy, transfer.dst.start.address,
           transfer.src.start.address, static_cast<Size>(transfer.width));
  }

  void fill(Location start, std::int64_t nbytes, std::uint8_t value) override {
    submit("a fill", api().DPCTLQueue_Memset, start.address, value, static_cast<Size>(nbytes));
  }

  void launch(Function& function, const Launch& launch) override {
    submit("a kernel launch", submit_kernel, std::ref(function), launch);
  }

  // SYCL can prefetch only towards a queue's device.
  void prefetch(Location start, std::int64_t nbytes, bool to_host) override {
    if (to_host) return;
    submit("a prefetch", api().DPCTLQueue_Prefetch, start.address, static_cast<Size>(nbytes));
  }

  bool can_wait(const Fence& fence) const override {
    const auto* known = dynamic_cast<const EventFence*>(&fence);
    return known != nullptr && api().DPCTLContext_AreEq(known->context(), context_.get());
  }

  void wait(const std::shared_ptr<Fence>& fence) override {
    submit_barrier(static_cast<const EventFence&>(*fence).event());
  }

  std::shared_ptr<Fence> record() override {
    if (!last_event_ || !is_in_order_) submit_barrier(nullptr);
    return std::make_shared<EventFence>(std::exchange(last_event_, nullptr), context_);
  }

  void synchronize() override {
    const EventHandle last = std::exchange(last_event_, nullptr);
    api().DPCTLQueue_Wait(queue_.get());
    if (last) EventFence(last, context_).done();
  }

  void* native_handle() const override { return is_borrowed_ ? queue_.get() : nullptr; }

 protected:
  /// Makes the next fence come after the commands that others have submitted meanwhile.
  void forget_last_event() { last_event_ = nullptr; }

 private:
  /// On an out-of-order queue, a barrier goes before each command. The barrier after it comes from
  /// the next command or from the next fence.
  template <class Command, class... Arguments>
  void submit(const char* action, Command command, Arguments... arguments) {
    if (!is_in_order_) submit_barrier(nullptr);
    last_event_ = own(command(queue_.get(), arguments...), api().DPCTLEvent_Delete, action);
  }

  /// Later commands wait for all earlier ones, and for `event` unless it is null.
  void submit_barrier(EventRef event) {
    last_event_ =
        own(api().DPCTLQueue_SubmitBarrierForEvents(queue_.get(), &event, event != nullptr ? 1 : 0),
            api().DPCTLEvent_Delete, "a barrier");
  }

  ContextHandle context_;
  QueueHandle queue_;
  bool is_borrowed_;
  bool is_in_order_;
  /// The event of the latest command, unless a fence has taken it. `record` uses it to avoid
  /// submitting a barrier.
  EventHandle last_event_;
};

class ExporterStream final : public SyclStream {
 public:
  using SyclStream::SyclStream;

  void wait(const std::shared_ptr<Fence>& fence) override {
    const std::scoped_lock lock(mutex_);
    SyclStream::wait(fence);
  }

  std::shared_ptr<Fence> record() override {
    const std::scoped_lock lock(mutex_);
    forget_last_event();
    return SyclStream::record();
  }

 private:
  Mutex mutex_;
};

}  // namespace

std::shared_ptr<Stream> wrap_exporter_queue(ContextHandle context, QueueHandle queue) {
  return std::make_shared<ExporterStream>(std::move(context), std::move(queue), true);
}

std::unique_ptr<Stream> wrap_queue(ContextHandle context, QueueHandle queue, bool is_borrowed) {
  return std::make_unique<SyclStream>(std::move(context), std::move(queue), is_borrowed);
}

}  // namespace devferry::detail::sycl
