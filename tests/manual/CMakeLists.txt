find_package(Python3 REQUIRED)
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
set(blocks ${PROJECT_BINARY_DIR}/manual)
add_custom_command(OUTPUT ${blocks}/readme.cc DEPENDS extract.py manual_test.cc ${pages}
                   COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/extract.py ${PROJECT_SOURCE_DIR} ${blocks})

add_executable(readme_program ${blocks}/readme.cc)
target_link_libraries(readme_program PRIVATE meshcomm::meshcomm)

meshcomm_test(manual manual_test.cc ../rendezvous/planes.cc)
set_source_files_properties(manual_test.cc PROPERTIES OBJECT_DEPENDS ${blocks}/readme.cc)
target_include_directories(manual_test SYSTEM PRIVATE ${blocks})
target_link_libraries(manual_test PRIVATE meshcomm_test_files spdlog::spdlog)
target_compile_definitions(manual_test PRIVATE PROGRAMS="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/")
add_dependencies(manual_test meshcomm_command readme_program)
