meshcomm_test(bench floor_test.cc perf_test.cc)
target_link_libraries(bench_test PRIVATE meshcomm_perf nlohmann_json::nlohmann_json)
target_compile_definitions(bench_test PRIVATE PROGRAMS="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/")
add_dependencies(bench_test meshcomm_command perf_programs host_perf)
