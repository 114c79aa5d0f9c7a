# Sets MESHCOMM_WITH_CUDA. With it, the target meshcomm_gpu_headers gives the headers of CUDA and NCCL. NCCL itself is
# loaded at run time.
set(MESHCOMM_CUDA AUTO CACHE STRING "Build the GPU backend: ON, OFF, or AUTO for whenever CUDA and NCCL are found")
string(TOUPPER "${MESHCOMM_CUDA}" cuda_wish)
set(MESHCOMM_WITH_CUDA OFF)
if(NOT cuda_wish)
  return()
endif()

find_package(CUDAToolkit 12.1 QUIET) # The first in which a kernel can have 32 KB of parameters.
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT NCCL_INCLUDE_DIR)
  set(advice "It needs CUDA 12.1 or later (CUDAToolkit_ROOT) and nccl.h (NCCL_ROOT).")
  if(NOT cuda_wish STREQUAL "AUTO")
    message(FATAL_ERROR "MESHCOMM_CUDA is on, but the GPU backend cannot be built. ${advice}")
  endif()
  message(NOTICE "Building meshcomm without the GPU backend. ${advice}")
  return()
endif()

set(MESHCOMM_WITH_CUDA ON)
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80) # Machine code and PTX, which the driver compiles for any later GPU.
endif()
enable_language(CUDA)
# nvcc may use another g++ than ours, whose libraries must not come before our own in a link.
set(CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES ${CUDAToolkit_LIBRARY_DIR})
# CMake before 3.25.2 does not know nvcc's flag for C++20.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)

add_library(meshcomm_gpu_headers INTERFACE)
target_include_directories(meshcomm_gpu_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
target_link_libraries(meshcomm PRIVATE $<BUILD_INTERFACE:meshcomm_gpu_headers>)
