meshcomm_test(core reduction_test.cc tensor_test.cc settings_test.cc)
