include_directories(${PROJECT_SOURCE_DIR})

add_library(meshcomm_perf STATIC perf/collectives.cc perf/driver.cc perf/flags.cc perf/report.cc perf/test_data.cc)
target_include_directories(meshcomm_perf INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_definitions(meshcomm_perf PRIVATE MESHCOMM_VERSION="${PROJECT_VERSION}")
target_link_libraries(meshcomm_perf PUBLIC meshcomm::meshcomm PRIVATE absl::str_format CLI11::CLI11
                                                                      nlohmann_json::nlohmann_json)
if(MESHCOMM_WITH_CUDA)
  target_sources(meshcomm_perf PRIVATE perf/raw_gpu.cc)
  target_link_libraries(meshcomm_perf PRIVATE meshcomm_gpu_headers)
else()
  target_sources(meshcomm_perf PRIVATE perf/no_raw_gpu.cc)
endif()
add_custom_target(perf_programs)
foreach(name broadcast all_gather all_reduce reduce_scatter alltoall reduce gather scatter sendrecv)
  add_executable(${name}_perf perf/main.cc)
  target_compile_definitions(${name}_perf PRIVATE PROGRAM="${name}_perf")
  target_link_libraries(${name}_perf PRIVATE meshcomm_perf)
  add_dependencies(perf_programs ${name}_perf)
  install(TARGETS ${name}_perf)
endforeach()

foreach(name gpu_perf host_perf)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE meshcomm_perf absl::str_format)
  install(TARGETS ${name})
endforeach()

add_executable(machine_limits peers/machine_limits.cc)
target_link_libraries(machine_limits PRIVATE meshcomm::meshcomm Threads::Threads)

add_executable(reshard_perf reshard_perf.cc reshard/model.cc reshard/overheads.cc)
target_link_libraries(reshard_perf PRIVATE meshcomm::meshcomm absl::str_format CLI11::CLI11)
install(TARGETS reshard_perf)

add_executable(checkpoint_perf checkpoint_perf.cc)
target_link_libraries(checkpoint_perf PRIVATE meshcomm::meshcomm absl::str_format CLI11::CLI11)
install(TARGETS checkpoint_perf)

add_executable(join_perf join_perf.cc)
target_link_libraries(join_perf PRIVATE meshcomm_job absl::str_format)

# What bench/compare runs.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_FOUND)
  add_executable(beside_mpi peers/beside_mpi.cc)
  target_link_libraries(beside_mpi PRIVATE meshcomm::meshcomm MPI::MPI_CXX)
endif()
