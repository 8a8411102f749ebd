file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
# hostcopy lists its own files, because which ones are built, and how, depends on the processor.
list(FILTER sources EXCLUDE REGEX "/src/hostcopy/")
target_sources(devferry PRIVATE ${sources})
add_subdirectory(hostcopy)
