# Starts and supervises the ranks of a job, for any program in this tree.
add_library(meshcomm_job STATIC job.cc sessions.cc)
target_link_libraries(meshcomm_job PUBLIC meshcomm::meshcomm PRIVATE absl::cleanup)

add_executable(meshcomm_command
  main.cc
  run.cc)
set_target_properties(meshcomm_command PROPERTIES OUTPUT_NAME meshcomm)
target_compile_definitions(meshcomm_command PRIVATE MESHCOMM_VERSION="${PROJECT_VERSION}")
target_link_libraries(meshcomm_command PRIVATE meshcomm_job CLI11::CLI11)
install(TARGETS meshcomm_command)
