if(NOT MESHCOMM_WITH_CUDA)
  meshcomm_sources(SOURCES device_choice.cc no_cuda.cc)
  return()
endif()

meshcomm_sources(SOURCES cuda_api.cc device_choice.cc device_ops.cc gpu.cc)

# Kept apart, so that the installed package does not ask its users to enable the CUDA language.
add_library(meshcomm_kernels OBJECT kernels.cu)
target_include_directories(meshcomm_kernels PRIVATE ${PROJECT_BINARY_DIR}/include)
target_link_libraries(meshcomm_kernels PRIVATE absl::statusor)
# A fused multiply-add would give a complex product other bits than the CPU does.
target_compile_options(meshcomm_kernels PRIVATE --fmad=false)
target_sources(meshcomm PRIVATE $<TARGET_OBJECTS:meshcomm_kernels>)
target_link_libraries(meshcomm PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
