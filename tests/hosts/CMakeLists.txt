meshcomm_test(hosts ../collectives/op_model.cc across_hosts_test.cc namespaces_test.cc)
set_source_files_properties(../collectives/op_model.cc PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
target_compile_definitions(hosts_test PRIVATE MESHCOMM_COMMAND="$<TARGET_FILE:meshcomm_command>"
                                              CONFORMANCE="$<TARGET_FILE:meshcomm_conformance>"
                                              VECTORS="${PROJECT_SOURCE_DIR}/tests/conformance"
                                              EXPORT_WEIGHTS="$<TARGET_FILE:export_weights>")
add_dependencies(hosts_test meshcomm_command meshcomm_conformance export_weights)
if(MESHCOMM_WITH_CUDA)
  target_compile_definitions(hosts_test PRIVATE SIMULATOR="$<TARGET_FILE:meshcomm_simulator>")
  add_dependencies(hosts_test meshcomm_simulator)
endif()

# scripts/extras/hosts runs these and more on both numbers of hosts, with no case left out.
meshcomm_test_on_hosts(collectives 3 "every operation is right on both*" "every operation is right when*" "*2^31*")
meshcomm_test_on_hosts(failures 2)
meshcomm_test_on_hosts(checkpoint 2)
