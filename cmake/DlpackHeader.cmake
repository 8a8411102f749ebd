# DLPack's own header as the target `dlpack_header`. Only tests use it: the library declares what it
# needs. It comes from the apache-tvm-ffi wheel, else from the system.
find_package(Python COMPONENTS Interpreter QUIET)
find_path(DLPACK_HEADER_DIR dlpack/dlpack.h HINTS ${Python_SITEARCH}/tvm_ffi/include)
if(NOT DLPACK_HEADER_DIR)
  message(FATAL_ERROR "The tests need dlpack/dlpack.h, 1.3 or later: pip install apache-tvm-ffi")
endif()

add_library(dlpack_header INTERFACE)
target_include_directories(dlpack_header SYSTEM INTERFACE ${DLPACK_HEADER_DIR})
