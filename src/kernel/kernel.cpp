#include "devferry/kernel.hpp"

#include <utility>

#include "kernel/kernel_state.hpp"
#include "kernel/launch.hpp"

namespace devferry {

Kernel::Kernel(std::string source, const std::string& name, std::string_view signature)
    : Kernel(std::move(source), name, signature, Options{}) {}

Kernel::Kernel(std::string source, const std::string& name, std::string_view signature,
               Options options)
    : state_(std::make_shared<detail::KernelState>(name, std::move(options))) {
  specialize(std::move(source), name, signature);
}

void Kernel::specialize(std::string source, const std::string& name,
                        std::string_view signature) const {
  state_->add(std::move(source), name, signature);
}

void Kernel::launch(const LaunchConfig& config, std::span<const Argument> arguments) const {
  detail::launch(*state_, state_->best_match(arguments), config, arguments);
}

const std::string& Kernel::name() const { return state_->name(); }

Kernel::CacheInfo Kernel::cache_info() const { return state_->cache_info(); }

std::string Kernel::serialize() const { return state_->serialize(); }

Kernel Kernel::deserialize(std::string_view bytes) {
  return Kernel(detail::KernelState::deserialize(bytes));
}

}  // namespace devferry
