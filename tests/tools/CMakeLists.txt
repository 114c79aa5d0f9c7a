add_executable(scripted_rank scripted_rank.cc)
target_link_libraries(scripted_rank PRIVATE meshcomm::meshcomm)

meshcomm_test(tools doctor_test.cc nodes_test.cc run_test.cc)
target_link_libraries(tools_test PRIVATE meshcomm_job)
target_compile_definitions(tools_test PRIVATE MESHCOMM_COMMAND="$<TARGET_FILE:meshcomm_command>"
                                              SCRIPTED_RANK="$<TARGET_FILE:scripted_rank>")
add_dependencies(tools_test meshcomm_command scripted_rank)
if(MESHCOMM_WITH_CUDA)
  target_link_libraries(tools_test PRIVATE meshcomm_simulator)
  set_source_files_properties(doctor_test.cc PROPERTIES COMPILE_DEFINITIONS WITH_SIMULATOR)
endif()

set(name "tools: plan draws layouts and counts bytes")
add_test(NAME ${name} COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/plan_test.py)
set_tests_properties(${name} PROPERTIES LABELS tools TIMEOUT 300 ENVIRONMENT MESHCOMM=$<TARGET_FILE:meshcomm_command>)

set(name "tools: checkpoint shows, verifies and merges")
add_test(NAME ${name} COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/checkpoint_test.py)
set_tests_properties(${name} PROPERTIES LABELS tools TIMEOUT 300 ENVIRONMENT MESHCOMM=$<TARGET_FILE:meshcomm_command>)
