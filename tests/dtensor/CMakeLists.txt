meshcomm_test(dtensor allocations.cc box_index_test.cc broadcast_state_test.cc dtensor_test.cc layout_test.cc mesh_test.cc
              plan_test.cc redistribute_test.cc reference.cc samples.cc transfer_patterns_test.cc transfer_test.cc)
if(MESHCOMM_WITH_GLOO)
  target_sources(dtensor_test PRIVATE transfer_hosts_test.cc)
endif()
meshcomm_test_on_simulator(dtensor box_index_test layout_test plan_test transfer_hosts_test)

# misuse.cc must compile as it is, and with MACRO defined must fail with an error that matches EXPECTED.
function(compile_test name macro expected)
  add_test(NAME "dtensor: ${name}" COMMAND_EXPAND_LISTS
           COMMAND ${CMAKE_CXX_COMPILER} -std=c++20 -fsyntax-only -D${macro} ${CMAKE_CURRENT_SOURCE_DIR}/misuse.cc
                   "-I$<JOIN:$<TARGET_PROPERTY:dtensor_test,INCLUDE_DIRECTORIES>,;-I>")
  set_tests_properties("dtensor: ${name}" PROPERTIES LABELS dtensor PASS_REGULAR_EXPRESSION "${expected}")
endfunction()
target_sources(dtensor_test PRIVATE misuse.cc)
compile_test("an int root does not compile" INT_ROOT "error:[^\n]*int[^\n]*Rank")
compile_test("a DTensor in a collective does not compile" DTENSOR_IN_COLLECTIVE
             "error:[^\n]*deleted.*call full_tensor\\(\\) or redistribute\\(\\)")
