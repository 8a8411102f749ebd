#include "runtime/backend.hpp"

#include "devferry/error.hpp"
#include "support/text.hpp"

// Default implementations of the optional calls. The core checks for support before it makes one.

namespace devferry::detail {

// NOLINTNEXTLINE(performance-unnecessary-value-param): overriders keep the job.
void Stream::call(std::function<void()> /*job*/) {
  fail<DeviceError>("this back end cannot run host work in a queue");
}

void Stream::wait(const std::shared_ptr<Fence>& /*fence*/) {
  fail<DeviceError>("this back end's streams cannot wait for a fence");
}

void Stream::transfer_between_peers(const PeerTransfer& /*transfer*/) {
  fail<DeviceError>("this back end has no transfers between devices");
}

std::shared_ptr<std::byte> Context::map(Stream& /*stream*/, Location /*start*/,
                                        std::int64_t /*nbytes*/, bool /*writable*/) {
  fail<DeviceError>("the ", info().backend, " back end cannot map memory");
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): overriders keep the pages.
Region Context::use_host_memory(HostPages /*pages*/) {
  fail<DeviceError>("the ", info().backend, " back end cannot use host memory in place");
}

std::string Context::compile(const std::string& /*source*/,
                             std::span<const std::string> /*options*/) {
  fail<CompileError>("the ", info().backend, " back end has no compiler");
}

std::shared_ptr<Program> Context::load(const std::string& /*binary*/) {
  fail<CompileError>("the ", info().backend, " back end cannot load programs");
}

}  // namespace devferry::detail
