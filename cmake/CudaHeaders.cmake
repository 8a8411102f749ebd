# NVIDIA's own headers as the target `cuda_headers`. Only tests use them: the library declares what
# it needs. They come from the nvidia-cuda-runtime and nvidia-cuda-nvrtc wheels, else the toolkit.
find_package(Python COMPONENTS Interpreter QUIET)
find_path(
  CUDA_HEADERS_DIR nvrtc.h
  HINTS ${Python_SITELIB}/nvidia/cu13/include ${Python_SITEARCH}/nvidia/cu13/include
  PATHS $ENV{CUDA_HOME}/include /usr/local/cuda/include)
if(NOT EXISTS "${CUDA_HEADERS_DIR}/cuda.h")
  unset(CUDA_HEADERS_DIR CACHE)
  message(FATAL_ERROR "The tests need cuda.h and nvrtc.h: "
                      "pip install nvidia-cuda-runtime nvidia-cuda-nvrtc")
endif()

add_library(cuda_headers INTERFACE)
target_include_directories(cuda_headers SYSTEM INTERFACE ${CUDA_HEADERS_DIR})
# Makes each name mean the exported symbol of that name, rather than its newest version.
target_compile_definitions(cuda_headers INTERFACE __CUDA_API_VERSION_INTERNAL)
