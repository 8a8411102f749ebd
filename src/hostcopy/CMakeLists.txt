target_sources(
  devferry
  PRIVATE axes.cpp
          converting.cpp
          hostcopy.cpp
          loops.cpp
          machine.cpp
          pages.cpp
          row_streams.cpp
          shuffle_tile.cpp
          tile.cpp
          tiled_copy.cpp
          tiling.cpp
          transpose_tile.cpp
          walk.cpp
          work_split.cpp
          simd/portable.cpp)
add_subdirectory(convert)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  # Only these files may use the wider instruction sets, because their code runs only after a CPU
  # check. They cannot use the precompiled header, which is built without these options.
  target_sources(devferry PRIVATE simd/avx2.cpp simd/avx512.cpp)
  set_source_files_properties(simd/avx2.cpp TARGET_DIRECTORY devferry
                              PROPERTIES COMPILE_OPTIONS -mavx2 SKIP_PRECOMPILE_HEADERS ON)
  set_source_files_properties(
    simd/avx512.cpp TARGET_DIRECTORY devferry
    PROPERTIES COMPILE_OPTIONS "-mavx512bw;-mavx512vbmi" SKIP_PRECOMPILE_HEADERS ON)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  target_sources(devferry PRIVATE simd/neon.cpp)
endif()
