// Loading modules, and the rules of a launch.

#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <cstring>
#include <string_view>

#include "driver.hpp"
#include "grid.hpp"
#include "image.hpp"
#include "memory.hpp"
#include "scratch_folder.hpp"
#include "streams.hpp"

namespace cuda_double {
namespace {

/// The limit on the total size of a kernel's parameters before CUDA 12.1.
constexpr std::size_t kMaxParameterBytes = 4096;

struct Module {
  Context* context = nullptr;
  std::shared_ptr<void> library = nullptr;  ///< Null for a real cubin, which cannot run here.
  std::string real_cubin = {};
  bool unloaded = false;
};

struct Function {
  std::shared_ptr<Module> module;
  const KernelEntry* kernel = nullptr;

  int max_threads() const {
    return kernel != nullptr && kernel->launch_bound > 0 ? kernel->launch_bound : kMaxBlockThreads;
  }
};

using Modules = Handles<CUmodule, Module>;
using Functions = Handles<CUfunction, Function>;

void check_cubin_fits(int architecture, const Context& context) {
  if (architecture / 10 != context.architecture / 10 || architecture > context.architecture) {
    throw Outcome{CUDA_ERROR_NO_BINARY_FOR_GPU};
  }
}

/// Accepts a cubin from the real NVRTC, so that a test can check that the real compiler builds
/// every kernel that a workload needs.
Module accept_real_cubin(Context& context, const char* image) {
  require(setting("COMPILE_ONLY", 0) != 0, CUDA_ERROR_INVALID_IMAGE,
          "the double cannot run a real cubin");
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  require(header.e_machine == EM_CUDA, CUDA_ERROR_INVALID_IMAGE, "not a cubin");
  const unsigned int shift = header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0;
  const auto architecture = static_cast<int>((header.e_flags >> shift) & 0xFFU);
  check_cubin_fits(architecture, context);
  ++counter("real_cubins_sm_" + std::to_string(architecture));
  return {&context, nullptr, std::string(image, header.e_shoff)};
}

Module load(Context& context, const char* text) {
  if (std::strncmp(text, ELFMAG, SELFMAG) == 0) return accept_real_cubin(context, text);
  const auto image = Image::decode(text);
  if (!image) throw Outcome{CUDA_ERROR_INVALID_IMAGE};
  if (!image->is_ptx) check_cubin_fits(image->architecture, context);
  if (image->architecture > context.architecture) throw Outcome{CUDA_ERROR_INVALID_PTX};
  const ScratchFolder scratch;
  void* library = dlopen(scratch.write("module.so", image->shared_object).c_str(), RTLD_NOW);
  if (library == nullptr) throw Outcome{CUDA_ERROR_INVALID_IMAGE, dlerror()};
  ++counter(image->is_ptx ? "ptx_loads" : "cubin_loads");
  return {&context, std::shared_ptr<void>(library, dlclose)};
}

const KernelEntry* find_kernel(const Module& module, const std::string& name) {
  if (module.library == nullptr) {
    if (module.real_cubin.find(".text." + name + '\0') != std::string::npos) return nullptr;
  } else {
    const void* table = dlsym(module.library.get(), "cuda_double_kernels");
    for (const auto* entry = static_cast<const KernelEntry*>(table); entry->name; ++entry) {
      if (entry->name == name) return entry;
    }
  }
  throw Outcome{CUDA_ERROR_NOT_FOUND};
}

const Function& live_function(CUfunction handle) {
  const Function& function = *immortal<Functions>().get(handle);
  require(!function.module->unloaded, CUDA_ERROR_INVALID_HANDLE, "the module was unloaded");
  require(function.module->context == &current_context(), CUDA_ERROR_INVALID_HANDLE,
          "the function belongs to another context");
  return function;
}

void check_shape(Index3 blocks, Index3 threads, int max_threads) {
  require(std::min({blocks.x, blocks.y, blocks.z, threads.x, threads.y, threads.z}) > 0,
          CUDA_ERROR_INVALID_VALUE, "a dimension is zero");
  require(blocks.x <= 2147483647U && std::max(blocks.y, blocks.z) <= 65535,
          CUDA_ERROR_INVALID_VALUE, "the grid is too large");
  require(threads.z <= 64 && 1.0 * threads.x * threads.y * threads.z <= max_threads,
          CUDA_ERROR_INVALID_VALUE, "the block is too large");
}

/// A copy of a launch's arguments, made while the caller's pointers are still valid.
struct Arguments {
  std::vector<std::vector<std::max_align_t>> values;
  std::vector<void*> addresses;
  Operands operands;
  bool has_pageable_pointer = false;

  Arguments(const Parameter* parameters, void* const* given) {
    std::size_t total = 0;
    for (std::size_t i = 0; parameters[i].size != 0; ++i) {
      require(given != nullptr, CUDA_ERROR_INVALID_VALUE, "no arguments");
      total += parameters[i].size;
      auto& value = values.emplace_back((parameters[i].size / sizeof(std::max_align_t)) + 1);
      addresses.push_back(std::memcpy(value.data(), given[i], parameters[i].size));
      if (!parameters[i].is_pointer) continue;
      const void* pointer = *static_cast<void* const*>(addresses.back());
      operands.push_back(find_allocation(pointer));
      // The double could dereference a pointer to pageable memory, but a GPU could not.
      if (pointer != nullptr && operands.back() == nullptr) has_pageable_pointer = true;
    }
    require(total <= kMaxParameterBytes, CUDA_ERROR_INVALID_VALUE, "the arguments are too large");
  }
};

void run(const Function& function, Index3 blocks, Index3 threads, unsigned int shared_bytes,
         const Arguments& arguments) {
  const Module& module = *function.module;
  if (module.unloaded) {
    raise_fault(*module.context, CUDA_ERROR_LAUNCH_FAILED, "a module was unloaded before its use");
  } else if (arguments.has_pageable_pointer) {
    raise_fault(*module.context, CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel was given pageable memory");
  } else {
    auto* state = static_cast<ThreadState*>(dlsym(module.library.get(), "cuda_double_thread"));
    auto* shared = static_cast<char*>(dlsym(module.library.get(), "cuda_double_dynamic_shared"));
    constexpr char kUntouched = 0x5a;
    std::fill_n(shared, kDynamicSharedBytes, kUntouched);
    run_grid(*module.context,
             {function.kernel, state, blocks, threads, arguments.addresses.data()});
    if (std::count(shared + shared_bytes, shared + kDynamicSharedBytes, kUntouched) !=
        kDynamicSharedBytes - shared_bytes) {
      raise_fault(*module.context, CUDA_ERROR_ILLEGAL_ADDRESS,
                  "a kernel wrote past its dynamic shared memory");
    }
  }
}

}  // namespace
}  // namespace cuda_double

using namespace cuda_double;

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  return enter(__func__, [&] {
    *handle = immortal<Modules>().add(
        std::make_shared<Module>(load(current_context(), static_cast<const char*>(image))));
  });
}

CUresult cuModuleUnload(CUmodule handle) {
  return enter(__func__, [&] {
    require(immortal<Modules>().get(handle)->context == &current_context(),
            CUDA_ERROR_INVALID_CONTEXT, "the module belongs to another context");
    immortal<Modules>().remove(handle)->unloaded = true;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return enter(__func__, [&] {
    current_context();
    const auto& module = immortal<Modules>().get(handle);
    *function = immortal<Functions>().add(
        std::make_shared<Function>(Function{module, find_kernel(*module, name)}));
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction handle) {
  return enter(__func__, [&] {
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, CUDA_ERROR_INVALID_VALUE,
            "the double does not model this attribute");
    *value = live_function(handle).max_threads();
  });
}

CUresult cuFuncGetParamInfo(CUfunction handle, size_t index, size_t* offset, size_t* size) {
  return enter(__func__, [&] {
    const KernelEntry* kernel = live_function(handle).kernel;
    if (kernel == nullptr) throw Outcome{CUDA_ERROR_NOT_SUPPORTED};
    for (std::size_t i = 0; i <= index; ++i) {
      if (kernel->parameters[i].size == 0) throw Outcome{CUDA_ERROR_INVALID_VALUE};
    }
    *offset = 0;  // The double passes each argument by itself.
    *size = kernel->parameters[index].size;
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned int grid_x, unsigned int grid_y,
                        unsigned int grid_z, unsigned int block_x, unsigned int block_y,
                        unsigned int block_z, unsigned int shared_bytes, CUstream stream_handle,
                        void** parameters, void** extra) {
  return enter(__func__, [&] {
    const auto stream = current_stream(stream_handle);
    const Function& function = live_function(handle);
    const Index3 blocks = {grid_x, grid_y, grid_z};
    const Index3 threads = {block_x, block_y, block_z};
    check_shape(blocks, threads, function.max_threads());
    require(extra == nullptr, CUDA_ERROR_INVALID_VALUE, "the double does not model `extra`");
    require(shared_bytes <= kDynamicSharedBytes, CUDA_ERROR_INVALID_VALUE,
            "a launch asks for too much dynamic shared memory");
    if (function.kernel == nullptr) return;
    const auto arguments = std::make_shared<Arguments>(function.kernel->parameters, parameters);
    submit(stream, arguments->operands, [function, blocks, threads, shared_bytes, arguments] {
      run(function, blocks, threads, shared_bytes, *arguments);
    });
  });
}
