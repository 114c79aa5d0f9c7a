# Starts and supervises the ranks of a job, for any program in this tree.
add_library(meshcomm_job STATIC core_binding.cc job.cc job_result.cc nodes.cc sessions.cc tagged_output.cc)
target_link_libraries(meshcomm_job PUBLIC meshcomm::meshcomm PRIVATE absl::cleanup)

add_executable(meshcomm_command
  checkpoint.cc
  checkpoint_merge.cc
  doctor.cc
  main.cc
  ownership.cc
  plan.cc
  plan_report.cc
  plan_svg.cc
  run.cc
  trace.cc
  trace_report.cc
  trace_timeline.cc)
set_target_properties(meshcomm_command PROPERTIES OUTPUT_NAME meshcomm)
target_compile_definitions(meshcomm_command PRIVATE MESHCOMM_VERSION="${PROJECT_VERSION}")
target_link_libraries(meshcomm_command PRIVATE meshcomm_job absl::str_format CLI11::CLI11)
if(MESHCOMM_WITH_CUDA)
  target_sources(meshcomm_command PRIVATE gpu_report.cc)
  target_link_libraries(meshcomm_command PRIVATE meshcomm_gpu_headers ${CMAKE_DL_LIBS})
else()
  target_sources(meshcomm_command PRIVATE no_gpu_report.cc)
endif()
install(TARGETS meshcomm_command)
