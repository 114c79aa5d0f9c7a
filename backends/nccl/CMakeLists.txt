if(MESHCOMM_WITH_CUDA)
  meshcomm_sources(SOURCES launch_queue.cc lowering.cc nccl_api.cc nccl_communicator.cc)
endif()
