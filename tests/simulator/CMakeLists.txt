if(NOT MESHCOMM_WITH_CUDA)
  return()
endif()

# Stands in for libnccl and the CUDA runtime. It takes nothing from the real runtime but the texts of its errors.
add_library(meshcomm_simulator SHARED communicators.cc cuda_table.cc exchange.cc launches.cc machine.cc memory.cc
                                      nccl_call.cc scheduler.cc streams.cc)
target_include_directories(meshcomm_simulator PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/include)
target_link_libraries(meshcomm_simulator PUBLIC meshcomm_gpu_headers
                      PRIVATE absl::statusor absl::strings CUDA::cudart_static Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(meshcomm_simulator PRIVATE LINKER:-Bsymbolic LINKER:--exclude-libs,ALL)
# Only the loops over elements repay the time that optimising takes.
set_source_files_properties(communicators.cc exchange.cc launches.cc machine.cc streams.cc PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(cuda_table.cc memory.cc nccl_call.cc scheduler.cc PROPERTIES COMPILE_OPTIONS -O2)

meshcomm_test(simulator cuda_rules_test.cc life_cycle_test.cc nccl_rules_test.cc rig.cc)
target_link_libraries(simulator_test PRIVATE meshcomm_simulator)
