find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS NB_DOMAIN devferry ${sources})
devferry_internal(_core)
# nanobind optimizes for size. These files run on each small copy, launch and pickle.
set_source_files_properties(
  arguments.cpp configured_kernel.cpp functions.cpp importing.cpp launching.cpp
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O2>)
target_link_libraries(_core PRIVATE devferry Python::NumPy)
install(TARGETS _core LIBRARY DESTINATION devferry COMPONENT python)
