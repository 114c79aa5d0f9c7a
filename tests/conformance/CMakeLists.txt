# The program is part of the package, so it is built with or without the tests.
add_executable(meshcomm_conformance checker.cc main.cc vectors.cc)
target_link_libraries(meshcomm_conformance PRIVATE meshcomm_job absl::str_format CLI11::CLI11
                                                   nlohmann_json::nlohmann_json)
set(vectors distribute.jsonl mesh.jsonl redistribute.jsonl)
install(TARGETS meshcomm_conformance)
install(FILES ${vectors} DESTINATION ${CMAKE_INSTALL_DATADIR}/meshcomm/conformance)

if(NOT MESHCOMM_BUILD_TESTS)
  return()
endif()

function(run_vectors name)
  add_test(NAME "conformance: ${name}" COMMAND meshcomm_conformance --device cpu ${ARGN}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties("conformance: ${name}" PROPERTIES LABELS conformance TIMEOUT 300)
  if(MESHCOMM_WITH_CUDA)
    add_test(NAME "simulated conformance: ${name}" COMMAND meshcomm_conformance --device cuda ${ARGN}
             WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties("simulated conformance: ${name}" PROPERTIES LABELS conformance_on_simulator TIMEOUT 300
                         ENVIRONMENT MESHCOMM_NCCL_LIBRARY=$<TARGET_FILE:meshcomm_simulator>)
  endif()
endfunction()

run_vectors("our vectors pass" ${vectors})
file(GLOB more_vectors CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/../shared/conformance/*.jsonl)
if(more_vectors)
  run_vectors("the vectors beside the checkout pass" ${more_vectors})
endif()

meshcomm_test(conformance runner_test.cc)
target_link_libraries(conformance_test PRIVATE meshcomm_test_files)
target_compile_definitions(conformance_test PRIVATE MESHCOMM_COMMAND="$<TARGET_FILE:meshcomm_command>"
                                                    CONFORMANCE="$<TARGET_FILE:meshcomm_conformance>")
add_dependencies(conformance_test meshcomm_command meshcomm_conformance)
