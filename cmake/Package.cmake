include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/meshcomm)
install(TARGETS meshcomm EXPORT meshcomm-targets)
install(EXPORT meshcomm-targets NAMESPACE meshcomm:: DESTINATION ${package_dir})
configure_package_config_file(${CMAKE_CURRENT_LIST_DIR}/meshcomm-config.cmake.in meshcomm-config.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(meshcomm-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/meshcomm-config.cmake ${PROJECT_BINARY_DIR}/meshcomm-config-version.cmake
        DESTINATION ${package_dir})
