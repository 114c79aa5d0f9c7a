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

if(TARGET gpt2)
  meshcomm_test(gpt2 gpt2_test.cc ../dtensor/allocations.cc)
  target_link_libraries(gpt2_test PRIVATE gpt2_model meshcomm_test_files)
  target_compile_definitions(gpt2_test PRIVATE MESHCOMM_COMMAND="$<TARGET_FILE:meshcomm_command>"
                                               GPT2="$<TARGET_FILE:gpt2>")
  add_dependencies(gpt2_test meshcomm_command gpt2)

  add_executable(gpt2_tokenize gpt2_tokenize.cc)
  target_include_directories(gpt2_tokenize PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(gpt2_tokenize PRIVATE gpt2_model)
endif()
