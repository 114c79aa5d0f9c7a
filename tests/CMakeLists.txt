find_package(Catch2 REQUIRED)
include(Catch)

add_library(meshcomm_test_support STATIC support/checks.cc support/gate.cc support/hosts.cc support/processes.cc
                                         support/ranks.cc support/tensors.cc)
target_include_directories(meshcomm_test_support PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(meshcomm_test_support PUBLIC meshcomm::meshcomm Catch2::Catch2WithMain Threads::Threads)
target_precompile_headers(meshcomm_test_support PRIVATE ${MESHCOMM_COMMON_HEADERS} <random> <tests/support/catch.h>)
# Cases only drive the library, so they are not optimised: that halves their build time. A precompiled header serves
# only files that have its flags.
set(MESHCOMM_TEST_FLAGS -O0 -fPIC CACHE INTERNAL "")
target_compile_options(meshcomm_test_support PRIVATE ${MESHCOMM_TEST_FLAGS})

# A Catch2 program, each of whose cases is a CTest test labelled NAME. Cases start more ranks than a machine has GPUs,
# so they stay on the CPU.
function(meshcomm_test name)
  add_executable(${name}_test ${ARGN})
  target_link_libraries(${name}_test PRIVATE meshcomm_test_support)
  target_compile_options(${name}_test PRIVATE ${MESHCOMM_TEST_FLAGS})
  target_precompile_headers(${name}_test REUSE_FROM meshcomm_test_support)
  catch_discover_tests(${name}_test TEST_PREFIX "${name}: "
    PROPERTIES LABELS ${name} TIMEOUT 300 ENVIRONMENT MESHCOMM_DEVICE=cpu SKIP_REGULAR_EXPRESSION Skipped:)
endfunction()

# Registers the cases of the program NAME once more, labelled NAME_on_simulator, with their worlds on simulated GPUs.
# Cases tagged [cpu] are left out, and so are those of any files that are given after NAME, without their ".cc".
function(meshcomm_test_on_simulator name)
  if(MESHCOMM_WITH_CUDA)
    add_dependencies(${name}_test meshcomm_simulator)
    list(TRANSFORM ARGN REPLACE ".+" "~[#\\0]" OUTPUT_VARIABLE without_files)
    string(JOIN "" cases "~[cpu]" ${without_files})
    catch_discover_tests(${name}_test TEST_SPEC --filenames-as-tags ${cases} TEST_PREFIX "simulated ${name}: "
      PROPERTIES LABELS ${name}_on_simulator TIMEOUT 300 ENVIRONMENT_MODIFICATION MESHCOMM_DEVICE=set:cuda
                 ENVIRONMENT MESHCOMM_NCCL_LIBRARY=${PROJECT_BINARY_DIR}/tests/simulator/libmeshcomm_simulator.so)
  endif()
endfunction()

# Registers the program NAME once more, labelled NAME_on_hosts, with every job spread over COUNT network namespaces.
# Cases tagged [one host] are left out, and so are any that are named after COUNT.
function(meshcomm_test_on_hosts name count)
  if(MESHCOMM_WITH_GLOO)
    list(TRANSFORM ARGN REPLACE ".+" "~\\0" OUTPUT_VARIABLE without_cases)
    add_test(NAME "${name} on ${count} hosts" COMMAND ${name}_test "~[one host]" ${without_cases})
    set_tests_properties("${name} on ${count} hosts" PROPERTIES LABELS ${name}_on_hosts TIMEOUT 600
      ENVIRONMENT "MESHCOMM_DEVICE=cpu;MESHCOMM_TEST_HOSTS=${count}" SKIP_REGULAR_EXPRESSION Skipped:)
  endif()
endfunction()

add_subdirectory(simulator)
add_subdirectory(core)
add_subdirectory(collectives)
add_subdirectory(rendezvous)
add_subdirectory(dtensor)
add_subdirectory(checkpoint)
add_subdirectory(tools)
add_subdirectory(embedding)
add_subdirectory(diagnosis)
add_subdirectory(manual)
if(MESHCOMM_BUILD_PROGRAMS)
  add_subdirectory(bench)
  add_subdirectory(examples)
  add_subdirectory(package)
endif()
add_subdirectory(nccl)
if(MESHCOMM_BUILD_PROGRAMS AND MESHCOMM_WITH_GLOO)
  add_subdirectory(hosts)
endif()
if(MESHCOMM_BUILD_PROGRAMS AND MESHCOMM_WITH_CUDA)
  add_subdirectory(gpu_check)
endif()
