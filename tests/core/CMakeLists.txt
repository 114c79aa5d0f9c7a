meshcomm_test(core bulk_copy_test.cc memory_traits_test.cc reduction_test.cc tensor_test.cc settings_test.cc)
