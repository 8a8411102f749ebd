target_sources(
  devferry
  PRIVATE axes.cpp
          hostcopy.cpp
          loops.cpp
          machine.cpp
          pages.cpp
          shuffle_tile.cpp
          tiled_copy.cpp
          tiling.cpp
          transpose_tile.cpp
          simd/portable.cpp)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  # Only this file may use AVX2: it runs after a check of the CPU. A header that was precompiled
  # without the flag does not fit it.
  target_sources(devferry PRIVATE simd/avx2.cpp)
  set_source_files_properties(simd/avx2.cpp TARGET_DIRECTORY devferry
                              PROPERTIES COMPILE_OPTIONS -mavx2 SKIP_PRECOMPILE_HEADERS ON)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(devferry PRIVATE simd/neon.cpp)
endif()
