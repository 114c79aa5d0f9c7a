meshcomm_test(collectives messages_test.cc op_model.cc operations_test.cc plain_op_test.cc reductions_test.cc
              refusals_test.cc shm_paths_test.cc)
meshcomm_test_on_simulator(collectives)
# Failures of CPU calls, which are reported by the call itself.
meshcomm_test(failures arena_test.cc failures_test.cc lifetime_test.cc task_queue_test.cc wait_habit_test.cc)
meshcomm_test(shm_costs copy_trial_test.cc shm_costs_test.cc shm_parcels_test.cc shm_steps_test.cc
              shm_tuning_test.cc shm_writers_test.cc)
set_source_files_properties(op_model.cc PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_BUILD_TYPE STREQUAL "Release")
  set(name "shm_costs: the compiler keeps the prefetches, and writes no string copies")
  add_test(NAME ${name} COMMAND python3 ${CMAKE_CURRENT_SOURCE_DIR}/machine_code_test.py $<TARGET_FILE:meshcomm>)
  set_tests_properties(${name} PROPERTIES LABELS shm_costs TIMEOUT 300)
endif()

# For scripts/extras/thread-sanitizer, which writes a faulty steps.h. Its users here take the place of the library's.
if(CMAKE_CXX_FLAGS MATCHES -fsanitize=thread)
  add_executable(weakened_test EXCLUDE_FROM_ALL lifetime_test.cc ../../backends/shm/mapped_collectives.cc
                 ../../backends/shm/piped_collectives.cc ../../backends/shm/shm_communicator.cc
                 ../../backends/shm/traded_collectives.cc)
  target_include_directories(weakened_test BEFORE PRIVATE ${PROJECT_BINARY_DIR}/weakened)
  target_link_libraries(weakened_test PRIVATE meshcomm_test_support hwy::hwy)
endif()
