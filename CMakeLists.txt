cmake_minimum_required(VERSION 3.22)
project(devferry VERSION 0.2.0 LANGUAGES CXX)

option(DEVFERRY_PYTHON "Build the Python extension" OFF)
option(DEVFERRY_TESTS "Build the C++ tests, and link the test back end into the extension" OFF)
option(DEVFERRY_WERROR "Treat warnings as errors" OFF)
option(DEVFERRY_PRECOMPILE_HEADERS "Precompile common headers, as sanitizer builds always do" OFF)
set(DEVFERRY_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(DEVFERRY_SANITIZE)
  add_compile_options(-fsanitize=${DEVFERRY_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${DEVFERRY_SANITIZE})
endif()

# Gives one of the project's own targets the private headers and the warning flags. Any further
# arguments are extra headers to precompile: large ones that most of the target's files include.
function(devferry_internal target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${target} PRIVATE -Wall -Wextra $<$<BOOL:${DEVFERRY_WERROR}>:-Werror>)
  # Not in every build, because clang-tidy and ccache cannot use a precompiled header.
  if(DEVFERRY_SANITIZE OR DEVFERRY_PRECOMPILE_HEADERS)
    target_precompile_headers(${target} PRIVATE
      ${ARGN} <algorithm> <atomic> <chrono> <filesystem> <functional> <map> <mutex> <sstream>
      <thread> <unordered_map> <devferry/array.hpp>)
  endif()
endfunction()

include(GNUInstallDirs)
find_package(Threads REQUIRED)

add_library(devferry STATIC)
add_library(devferry::devferry ALIAS devferry)
devferry_internal(devferry)
target_compile_features(devferry PUBLIC cxx_std_20)
target_include_directories(devferry PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(devferry PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
add_subdirectory(src)
include(cmake/Json.cmake)
include(cmake/Install.cmake)

if(DEVFERRY_PYTHON)
  add_subdirectory(bindings)
endif()
if(DEVFERRY_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
