find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_core NB_STATIC NB_SUPPRESS_WARNINGS NB_DOMAIN devferry ${sources})
devferry_internal(_core <nanobind/nanobind.h>)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR})
# nanobind optimizes for size, but a small copy, launch or pickle spends most of its time here.
target_compile_options(_core PRIVATE $<$<CONFIG:Release>:-O2>)
target_link_libraries(_core PRIVATE devferry Python::NumPy)
install(TARGETS _core LIBRARY DESTINATION devferry COMPONENT python)
