# Finds nlohmann's JSON headers, which only json.cpp includes. The system's copy comes first, then
# the nlohmann-json package that pip installs as a build requirement.
find_path(NLOHMANN_JSON_INCLUDE_DIR nlohmann/json.hpp)
if(NOT EXISTS "${NLOHMANN_JSON_INCLUDE_DIR}/nlohmann/json.hpp")
  unset(NLOHMANN_JSON_INCLUDE_DIR CACHE)
  find_package(Python COMPONENTS Interpreter QUIET)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.util as u; print(u.find_spec('nlohmann_json').submodule_search_locations[0])"
    OUTPUT_VARIABLE json_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_path(NLOHMANN_JSON_INCLUDE_DIR nlohmann/json.hpp HINTS "${json_package}/include")
endif()
if(NOT NLOHMANN_JSON_INCLUDE_DIR)
  message(FATAL_ERROR "devferry needs nlohmann's JSON library: install your system's package "
                      "(nlohmann-json3-dev on Debian), or run: pip install nlohmann-json")
endif()

if(NOT NLOHMANN_JSON_INCLUDE_DIR IN_LIST CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES)
  set_source_files_properties(src/serial/format/json.cpp PROPERTIES
    COMPILE_OPTIONS "-isystem;${NLOHMANN_JSON_INCLUDE_DIR}")
endif()
