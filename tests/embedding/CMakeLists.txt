meshcomm_test(embedding host_program_test.cc)
target_link_libraries(embedding_test PRIVATE spdlog::spdlog)
target_compile_definitions(embedding_test PRIVATE NM="${CMAKE_NM}" MESHCOMM_LIBRARY="$<TARGET_FILE:meshcomm>")
if(dlpack_FOUND)
  target_sources(embedding_test PRIVATE dlpack_test.cc)
  target_link_libraries(embedding_test PRIVATE dlpack::dlpack)
endif()
meshcomm_test_on_simulator(embedding)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_FOUND AND MPIEXEC_EXECUTABLE)
  add_executable(inside_mpi inside_mpi.cc)
  target_link_libraries(inside_mpi PRIVATE meshcomm::meshcomm MPI::MPI_CXX)
  set(name "embedding: an MPI program makes worlds of its own communicators")
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 4 $<TARGET_FILE:inside_mpi>)
  set(open_mpi OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
               PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader)
  list(APPEND open_mpi ASAN_OPTIONS=detect_leaks=0)  # Open MPI's modules leak.
  set_tests_properties(${name} PROPERTIES LABELS embedding TIMEOUT 120 ENVIRONMENT "${open_mpi}")
endif()

# Set by scripts/extras/libtorch. It is linked by hand, since Torch's package would bring in a second Abseil's headers.
if(MESHCOMM_LIBTORCH)
  add_executable(with_libtorch EXCLUDE_FROM_ALL with_libtorch.cc)
  target_compile_options(with_libtorch PRIVATE -O0 -idirafter ${MESHCOMM_LIBTORCH}/include)
  target_link_libraries(with_libtorch PRIVATE meshcomm::meshcomm ${MESHCOMM_LIBTORCH}/lib/libtorch_cpu.so
                                              ${MESHCOMM_LIBTORCH}/lib/libc10.so ${MESHCOMM_LIBTORCH}/lib/libstdc++.so)
  set_target_properties(with_libtorch PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endif()
