meshcomm_test(core bulk_copy_test.cc memory_traits_test.cc reduction_test.cc tensor_test.cc settings_test.cc)

add_executable(kernel_digests kernel_digests.cc) # For scripts/extras/arm-kernels.
target_link_libraries(kernel_digests PRIVATE meshcomm::meshcomm)
