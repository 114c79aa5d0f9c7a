add_library(meshcomm_perf STATIC perf/driver.cc perf/flags.cc perf/report.cc)
target_include_directories(meshcomm_perf PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_definitions(meshcomm_perf PRIVATE MESHCOMM_VERSION="${PROJECT_VERSION}")
target_link_libraries(meshcomm_perf PUBLIC meshcomm::meshcomm PRIVATE absl::str_format CLI11::CLI11
                                                                      nlohmann_json::nlohmann_json)
foreach(name broadcast_perf all_gather_perf)
  add_executable(${name} ${name}.cc)
  target_link_libraries(${name} PRIVATE meshcomm_perf)
  install(TARGETS ${name})
endforeach()

# What bench/compare runs.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_FOUND)
  add_executable(beside_mpi peers/beside_mpi.cc)
  target_link_libraries(beside_mpi PRIVATE meshcomm::meshcomm MPI::MPI_CXX)
endif()
