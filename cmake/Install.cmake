# The "library" component: headers, the static library, and what find_package(devferry) reads.
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/devferry)

install(TARGETS devferry EXPORT devferry-targets ARCHIVE COMPONENT library)
install(DIRECTORY include/devferry TYPE INCLUDE COMPONENT library)
install(EXPORT devferry-targets NAMESPACE devferry:: DESTINATION ${package_dir} COMPONENT library)

write_basic_package_version_file(${PROJECT_BINARY_DIR}/devferry-config-version.cmake
  COMPATIBILITY AnyNewerVersion)
install(FILES cmake/devferry-config.cmake ${PROJECT_BINARY_DIR}/devferry-config-version.cmake
  DESTINATION ${package_dir} COMPONENT library)
