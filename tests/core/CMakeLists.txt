meshcomm_test(core memory_traits_test.cc reduction_test.cc tensor_test.cc settings_test.cc)
