add_subdirectory(shm)
add_subdirectory(gloo)
add_subdirectory(tiered)
add_subdirectory(nccl)
