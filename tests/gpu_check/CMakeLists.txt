# What scripts/gpu-check packs.
add_custom_target(gpu_check_programs)
add_dependencies(gpu_check_programs meshcomm_command gpu_perf all_gather_perf broadcast_perf nccl_test diagnosis_test
                 collectives_test dtensor_test checkpoint_test)

meshcomm_test(gpu_check gpu_check_test.cc)
target_link_libraries(gpu_check_test PRIVATE meshcomm_simulator)
target_compile_definitions(gpu_check_test PRIVATE BUILD_DIRECTORY="${PROJECT_BINARY_DIR}")
if(NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize") # Instrumented programs are too large to pack.
  target_compile_definitions(gpu_check_test PRIVATE PACK_SCRIPT="${CMAKE_CURRENT_SOURCE_DIR}/pack.py")
endif()
add_dependencies(gpu_check_test gpu_check_programs)
