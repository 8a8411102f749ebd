# A separate CMake project, so that it can never end up in the wheel.
cmake_minimum_required(VERSION 3.20)
project(cuda_double LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(../../cmake/CudaHeaders.cmake)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS kernel_abi.hpp kernel_prelude.inc)
file(READ kernel_abi.hpp abi)
string(REPLACE "#pragma once" "" abi "${abi}")
file(READ kernel_prelude.inc prelude)
set(PRELUDE "${abi}${prelude}")
file(CONFIGURE OUTPUT generated/prelude_text.inc CONTENT [[R"prelude(@PRELUDE@)prelude"]] @ONLY)

# Every ABI of every documented driver function, as `PUBLISHED(name, version)`.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${CUDA_HEADERS_DIR}/cudaTypedefs.h)
file(READ ${CUDA_HEADERS_DIR}/cudaTypedefs.h typedefs)
string(REGEX MATCHALL "PFN_cu[A-Za-z0-9_]+_v[0-9]+\\)" published "${typedefs}")
list(TRANSFORM published REPLACE "PFN_(.+)_v([0-9]+)" "PUBLISHED(\\1, \\2")
list(JOIN published ",\n" PUBLISHED)
file(CONFIGURE OUTPUT generated/published.inc CONTENT "@PUBLISHED@\n" @ONLY)

add_library(cuda SHARED capture.cpp copies.cpp devices.cpp driver.cpp entry_points.cpp grid.cpp
                        memory.cpp modules.cpp pointers.cpp streams.cpp virtual_memory.cpp)
set_target_properties(cuda PROPERTIES SOVERSION 1)
# A fortified `longjmp` refuses to switch stacks, and the fibers in grid.cpp need it to.
set_source_files_properties(grid.cpp PROPERTIES COMPILE_OPTIONS -U_FORTIFY_SOURCE)

add_library(nvrtc SHARED host_compiler.cpp nvrtc.cpp)
set_target_properties(nvrtc PROPERTIES SOVERSION 13)
target_compile_definitions(nvrtc PRIVATE HOST_COMPILER="${CMAKE_CXX_COMPILER}"
                                         CACHE_FOLDER="${PROJECT_BINARY_DIR}/compiled")

foreach(target cuda nvrtc)
  target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR}/generated)
  target_compile_options(${target} PRIVATE -O1 -Wall -Wextra)
  target_link_libraries(${target} PRIVATE cuda_headers ${CMAKE_DL_LIBS} pthread)
  target_link_options(${target} PRIVATE -Wl,-Bsymbolic -Wl,--no-undefined)
endforeach()
