#include "kernel/launch.hpp"

#include <algorithm>
#include <cstring>
#include <memory_resource>
#include <stdexcept>
#include <utility>

#include "devferry/copy.hpp"
#include "kernel/stand_ins.hpp"
#include "runtime/device_state.hpp"
#include "runtime/dialect.hpp"
#include "runtime/placing.hpp"
#include "runtime/running.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

using std::invalid_argument;

Device choose_device(const KernelState& kernel, const Signature& signature,
                     const LaunchConfig& config, Arguments arguments) {
  const Device* chosen = config.queue ? &config.queue->device() : nullptr;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].array() == nullptr || arguments[i].travels()) continue;
    const Device& device = arguments[i].array()->device();
    if (chosen == nullptr) chosen = &device;
    if (&chosen->state() != &device.state() && *chosen != device) {
      fail<invalid_argument>("argument ", signature.argument_number(i), " of kernel '",
                             kernel.name(), "' is on ", device.spec(), ", but ",
                             config.queue ? "the queue" : "an earlier one", " is on ",
                             chosen->spec(), "; copy it there first");
    }
  }
  return chosen != nullptr ? *chosen : resolve_device({.device = config.device});
}

void check_arguments(const KernelState& kernel, const Signature& signature, Arguments arguments) {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Parameter& parameter = signature.parameters[i];
    if (const Array* array = arguments[i].array()) {
      if (parameter.mode != Mode::Read && array->buffer().readonly()) {
        fail<invalid_argument>("kernel '", kernel.name(), "' writes to argument ",
                               signature.argument_number(i), ", which is read-only");
      }
    } else if (!encode_number(*arguments[i].number(), parameter)) {
      fail<invalid_argument>("argument ", signature.argument_number(i), " of kernel '",
                             kernel.name(), "' is out of range for ", parameter.dtype.name());
    }
  }
}

void check_overlaps(const KernelState& kernel, const Signature& signature, Arguments arguments) {
  using enum Parameter::Overlap;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Parameter& first = signature.parameters[i];
    const Array* a = arguments[i].array();
    if (first.overlap == Any || a == nullptr || a->layout().size() == 0) continue;
    for (std::size_t j = i + 1; j < arguments.size(); ++j) {
      const Parameter& second = signature.parameters[j];
      const Array* b = arguments[j].array();
      const Parameter::Overlap rule = std::min(first.overlap, second.overlap);
      if (rule == Any || b == nullptr || (first.mode == Mode::Read && second.mode == Mode::Read) ||
          !(rule == Apart ? share_memory(*a, *b) : overlaps_partly(*a, *b))) {
        continue;
      }
      fail<invalid_argument>("arguments ", signature.argument_number(i), " and ",
                             signature.argument_number(j), " of kernel '", kernel.name(),
                             "' overlap, but it assigns slices from one array to another; pass a ",
                             "copy of one, or write a loop");
    }
  }
}

Launch choose_sizes(const KernelState& kernel, const LaunchConfig& config, const Device& device,
                    const Function& function) {
  const DeviceInfo& info = device.state().info();
  const std::int64_t limit = function.max_block_size();
  const Launch sizes = sizes_of(config, std::min({kDefaultBlockSize, limit, info.max_block[0]}));
  for (std::size_t axis = 0; axis < sizes.grid.size(); ++axis) {
    if (sizes.grid[axis] > info.max_grid[axis]) {
      fail<invalid_argument>("the grid ", std::span<const std::int64_t>(sizes.grid),
                             " exceeds the largest on ", device.spec(), ", ",
                             std::span<const std::int64_t>(info.max_grid));
    }
    if (sizes.block[axis] > info.max_block[axis]) {
      fail<invalid_argument>("the block ", std::span<const std::int64_t>(sizes.block),
                             " exceeds the largest on ", device.spec(), ", ",
                             std::span<const std::int64_t>(info.max_block));
    }
  }
  if (const std::int64_t threads = sizes.block[0] * sizes.block[1] * sizes.block[2];
      threads > limit) {
    fail<invalid_argument>("a block of ", threads, " threads is too large: kernel '", kernel.name(),
                           "' allows ", limit, " on ", device.spec());
  }
  return sizes;
}

/// Converts a launch's arguments to the form that back ends take, and collects their memory
/// accesses. Every array must satisfy `is_directly_usable`.
class PackedArguments {
 public:
  PackedArguments(const Signature& signature, Arguments arguments) {
    std::size_t word_count = 1;
    for (const Parameter& parameter : signature.parameters) word_count += 2 + (2 * parameter.rank);
    // Reserve the full size now, because `packed_` points into `words_`.
    words_.reserve(word_count);
    packed_.reserve((2 * arguments.size()) + 3);
    accesses_.reserve(arguments.size() + 1);
    for (std::size_t i = 0; i < arguments.size(); ++i) {
      if (const Array* array = arguments[i].array()) {
        add_array(*array, signature.parameters[i]);
      } else {
        add_number(*arguments[i].number(), signature.parameters[i]);
      }
    }
  }

  /// For `DV_DYNAMIC_SHARED_PARAMETER`.
  void add_dynamic_shared(std::int64_t nbytes, const Dialect& dialect) {
    words_.push_back(nbytes);
    packed_.push_back({words_from(words_.size() - 1)});
    if (!dialect.passes_shared_memory) return;
    // Drivers refuse a size of 0.
    packed_.push_back(
        {.shared_bytes = kLargestItem * std::max<std::int64_t>(ceil_div(nbytes, kLargestItem), 1)});
  }

  /// For `DV_FAULT_PARAMETER`.
  void add_fault(const Buffer& fault) {
    packed_.push_back({.memory = fault.memory()->region.start});
    accesses_.push_back(Access::whole(fault, Mode::ReadWrite));
  }

  std::span<const Argument> packed() const { return packed_; }
  Accesses take_accesses() { return std::move(accesses_); }

 private:
  void add_number(const Kernel::Argument::Number& number, const Parameter& parameter) {
    const auto bytes = encode_number(number, parameter).value_or(std::array<std::byte, 16>{});
    const std::size_t start = words_.size();
    words_.resize(start + 2);
    std::memcpy(&words_[start], bytes.data(), bytes.size());
    packed_.push_back({words_from(start).first(parameter.dtype.itemsize())});
  }

  void add_array(const Array& array, const Parameter& parameter) {
    const Layout& layout = array.layout();
    Location first;
    if (layout.size() > 0) {
      first = array.buffer().memory()->region.start + layout.offset();
      accesses_.push_back(Access::of(array.buffer(), layout, parameter.mode));
    }
    packed_.push_back({.memory = first});
    if (parameter.form == Parameter::Form::Pointer) return;
    const std::size_t start = words_.size();
    const std::int64_t unit = stride_unit(parameter.dtype);
    words_.push_back(first.offset / unit);
    words_.insert(words_.end(), layout.shape().begin(), layout.shape().end());
    for (const std::int64_t stride : layout.strides()) words_.push_back(stride / unit);
    packed_.push_back({words_from(start)});
  }

  std::span<const std::byte> words_from(std::size_t start) const {
    return std::as_bytes(std::span(words_).subspan(start));
  }

  std::array<std::byte, 2048> stack_;  // Saves most launches two heap allocations.
  std::pmr::monotonic_buffer_resource arena_{stack_.data(), stack_.size()};
  std::pmr::vector<std::int64_t> words_{&arena_};
  std::pmr::vector<Argument> packed_{&arena_};
  Accesses accesses_;
};

/// Throws `std::out_of_range` if `record` holds a failed bounds check. With a `queue`, the check is
/// enqueued instead. The caller has moved on by the time it runs, so a failure then marks the
/// kernel's outputs as damaged.
void report_fault(const std::string& kernel_name, const Buffer& record, const Signature& signature,
                  Arguments arguments, const std::optional<Queue>& queue) {
  const auto fault = std::make_shared<Fault>();
  copy(Buffer::wrap(std::as_writable_bytes(std::span(fault.get(), 1)), fault), record, queue);
  auto check = [fault, kernel_name] {
    if (fault->happened == 0) return;
    fail<std::out_of_range>("kernel '", kernel_name, "', line ", fault->line, ": index ",
                            fault->index, " is out of bounds for axis ", fault->axis, " with size ",
                            fault->extent);
  };
  if (!queue) {
    check();
    return;
  }
  Accesses written;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const Array* array = arguments[i].array();
    if (array == nullptr || signature.parameters[i].mode == Mode::Read) continue;
    written.push_back(Access::of(array->buffer(), array->layout(), Mode::ReadWrite));
  }
  queue->state().enqueue_check(std::move(written), std::move(check));
}

void submit(const Device& device, const std::optional<Queue>& queue,
            const std::shared_ptr<Function>& function, Launch sizes, PackedArguments& arguments) {
  sizes.arguments = arguments.packed();
  if (queue) {
    queue->state().enqueue_launch(arguments.take_accesses(), function, sizes);
    return;
  }
  const auto commands = [&](Stream& stream, Writing&) { stream.launch_blocking(*function, sizes); };
  run_blocking(arguments.take_accesses(), [&](Writing& writing) {
    run_on_borrowed_stream(device.state(), commands, writing);
  });
}

}  // namespace

void check_sizes(const LaunchConfig& config) {
  if (config.shared_bytes < 0 || config.shared_bytes > kMaxDynamicSharedBytes) {
    fail<invalid_argument>("a launch has 0 to ", kMaxDynamicSharedBytes,
                           " bytes of dynamic shared memory, not ", config.shared_bytes);
  }
  if (config.threads) {
    if (*config.threads >= 0) return;
    fail<invalid_argument>("a launch cannot have ", *config.threads, " threads");
  }
  std::int64_t total = 1;
  for (const auto& [what, extents] : {std::pair{"grid", &config.grid}, {"block", &config.block}}) {
    if (extents->empty() || extents->size() > 3 || std::ranges::min(*extents) < 1) {
      fail<invalid_argument>("a ", what, " has one to three positive extents, not ", *extents);
    }
    for (const std::int64_t extent : *extents) total = checked_mul(total, extent);
  }
}

Launch sizes_of(const LaunchConfig& config, std::int64_t block_size) {
  Launch sizes{.shared_bytes = config.shared_bytes};
  if (config.threads) {
    sizes.block[0] = block_size;
    sizes.grid[0] = ceil_div(*config.threads, block_size);
  } else {
    std::ranges::copy(config.grid, sizes.grid.begin());
    std::ranges::copy(config.block, sizes.block.begin());
  }
  return sizes;
}

void launch(KernelState& kernel, Specialization& specialization, const LaunchConfig& config,
            Arguments arguments) {
  const Signature& signature = specialization.signature;
  check_sizes(config);
  check_arguments(kernel, signature, arguments);
  check_overlaps(kernel, signature, arguments);
  const Device device = choose_device(kernel, signature, config, arguments);
  if (config.threads == 0) return;
  const std::shared_ptr<Function> function = kernel.function(specialization, device);
  const Launch sizes = choose_sizes(kernel, config, device, *function);

  std::optional<StandIns> stand_ins;
  for (std::size_t i = 0; i < arguments.size() && !stand_ins; ++i) {
    const Array* array = arguments[i].array();
    if (array != nullptr && !is_directly_usable(*array, signature.parameters[i], device)) {
      stand_ins.emplace(signature, arguments, device);
    }
  }
  std::optional<Buffer> fault;
  if (kernel.options().boundscheck) {
    fault = allocate_for_kernel(device, sizeof(Fault));
    fill(*fault, 0, config.queue);
  }

  if (stand_ins) stand_ins->copy_in(config.queue);
  PackedArguments packed(signature, stand_ins ? stand_ins->arguments() : arguments);
  if (specialization.has_dynamic_shared) {
    packed.add_dynamic_shared(config.shared_bytes, *device.state().info().dialect);
  }
  if (fault) packed.add_fault(*fault);
  submit(device, config.queue, function, sizes, packed);
  if (stand_ins) stand_ins->copy_back(config.queue);
  if (fault) report_fault(kernel.name(), *fault, signature, arguments, config.queue);
}

}  // namespace devferry::detail
