meshcomm_test(examples export_weights_test.cc train_fsdp_test.cc)
target_link_libraries(examples_test PRIVATE export_weights_job meshcomm_test_files)
target_compile_definitions(examples_test PRIVATE MESHCOMM_COMMAND="$<TARGET_FILE:meshcomm_command>"
                                                 EXPORT_WEIGHTS="$<TARGET_FILE:export_weights>"
                                                 TRAIN_FSDP="$<TARGET_FILE:train_fsdp>")
add_dependencies(examples_test meshcomm_command export_weights train_fsdp)
meshcomm_test_on_simulator(examples)

add_test(NAME "examples: the demo reads its arguments and downloads safely"
         COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/demo_test.py)
set_tests_properties("examples: the demo reads its arguments and downloads safely" PROPERTIES LABELS examples TIMEOUT 300)
