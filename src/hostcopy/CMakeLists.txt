target_sources(
  devferry
  PRIVATE axes.cpp
          converting.cpp
          hostcopy.cpp
          loops.cpp
          machine.cpp
          pages.cpp
          shuffle_tile.cpp
          tiled_copy.cpp
          tiling.cpp
          transpose_tile.cpp
          simd/portable.cpp)
add_subdirectory(convert)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  # Only this file may use AVX2, because its code runs only after a CPU check. It cannot use the
  # precompiled header, which is built without -mavx2.
  target_sources(devferry PRIVATE simd/avx2.cpp)
  set_source_files_properties(simd/avx2.cpp TARGET_DIRECTORY devferry
                              PROPERTIES COMPILE_OPTIONS -mavx2 SKIP_PRECOMPILE_HEADERS ON)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(devferry PRIVATE simd/neon.cpp)
endif()
