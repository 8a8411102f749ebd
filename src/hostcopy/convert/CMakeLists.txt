target_sources(devferry PRIVATE baseline.cpp converter.cpp)

# The compiler vectorizes these files' loops, which needs -O3, and the freedom to compute both sides
# of a floating-point select. They cannot use the precompiled header, which has other options.
function(devferry_number_kernels source)
  set(options -fno-trapping-math -ffp-contract=off ${ARGN})
  if(NOT DEVFERRY_SANITIZE)
    list(APPEND options $<$<NOT:$<CONFIG:Debug>>:-O3>)
  endif()
  set_source_files_properties(${source} TARGET_DIRECTORY devferry
                              PROPERTIES COMPILE_OPTIONS "${options}" SKIP_PRECOMPILE_HEADERS ON)
endfunction()

devferry_number_kernels(baseline.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(devferry PRIVATE avx2.cpp avx512.cpp)
  devferry_number_kernels(avx2.cpp -mavx2 -mf16c)
  devferry_number_kernels(avx512.cpp -mavx512f -mavx512bw -mavx512dq -mavx512vl
                          -mprefer-vector-width=512)
endif()
