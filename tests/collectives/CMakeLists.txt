meshcomm_test(collectives op_model.cc operations_test.cc reductions_test.cc refusals_test.cc)
meshcomm_test_on_simulator(collectives)
# Failures of CPU calls, which are reported by the call itself.
meshcomm_test(failures arena_test.cc failures_test.cc lifetime_test.cc)
meshcomm_test(shm_costs shm_costs_test.cc)
set_source_files_properties(op_model.cc PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
