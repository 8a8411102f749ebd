add_library(delayed_backend OBJECT support/delayed_backend.cpp)
devferry_internal(delayed_backend)
target_include_directories(delayed_backend PUBLIC support)
target_link_libraries(delayed_backend PUBLIC devferry)
if(TARGET _core)
  target_link_libraries(_core PRIVATE delayed_backend)
  target_sources(_core PRIVATE support/conversion_source.cpp support/driver_faults.cpp)
endif()

# The fuzzers are always declared, so that clang-tidy knows their flags. They link only in the
# build that `make fuzz` configures.
foreach(parser checkpoint kernel signature)
  add_executable(fuzz_${parser} EXCLUDE_FROM_ALL fuzz/target.cpp)
  devferry_internal(fuzz_${parser})
  target_compile_definitions(fuzz_${parser} PRIVATE DEVFERRY_PARSER=parse_${parser})
  target_link_libraries(fuzz_${parser} PRIVATE devferry)
  target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
endforeach()

# scripts/check-gpu needs only the test back end, and runs on machines that have no GoogleTest.
if(CMAKE_DISABLE_FIND_PACKAGE_GTest)
  return()
endif()
if(CMAKE_CROSSCOMPILING)
  # Debian's GoogleTest libraries are for the build machine, so compile it from source. The OpenCL
  # headers in /usr/include work for any architecture.
  set(INSTALL_GTEST OFF)
  add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)
  add_compile_options(-idirafter /usr/include)
else()
  find_package(GTest REQUIRED)
endif()
include(${PROJECT_SOURCE_DIR}/cmake/CudaHeaders.cmake)
include(${PROJECT_SOURCE_DIR}/cmake/DlpackHeader.cmake)

file(GLOB sources CONFIGURE_DEPENDS cpp/*_test.cpp)
add_executable(devferry_tests EXCLUDE_FROM_ALL ${sources})
devferry_internal(devferry_tests <gmock/gmock.h>)
# The tests spend their time in the library, and optimizing them only slows the build.
target_compile_options(devferry_tests PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_definitions(devferry_tests PRIVATE
  DEVFERRY_FUZZ_INPUTS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/inputs")
target_link_libraries(devferry_tests PRIVATE
  devferry delayed_backend cuda_headers dlpack_header GTest::gmock_main)

# One process for all cases, so that drivers start once.
add_test(NAME devferry_tests COMMAND devferry_tests --gtest_brief=1)
# The sanitizers guess where a loaded library's thread-local block ends. With newer glibc the guess
# can be wrong and crash the leak check, so intercept_tls_get_addr=0 turns it off.
set_tests_properties(devferry_tests PROPERTIES ENVIRONMENT
  "ASAN_OPTIONS=intercept_tls_get_addr=0;LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/support/leaks.supp:print_suppressions=0")
