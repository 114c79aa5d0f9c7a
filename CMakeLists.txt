cmake_minimum_required(VERSION 3.25)
project(meshcomm VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Collective communication with DeviceMesh and DTensor semantics")

option(MESHCOMM_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(MESHCOMM_BUILD_PROGRAMS "Build the examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

include(GNUInstallDirs)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")

find_package(Threads REQUIRED)
find_package(absl REQUIRED)
find_package(spdlog REQUIRED)
find_package(hwy REQUIRED)
find_package(Asio REQUIRED)
find_package(xxHash REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(CLI11 REQUIRED)
find_package(dlpack QUIET)

add_library(meshcomm)
add_library(meshcomm::meshcomm ALIAS meshcomm)
set_target_properties(meshcomm PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_compile_features(meshcomm PUBLIC cxx_std_20)
target_compile_options(meshcomm PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
# GCC writes a copy whose length it can bound as a string instruction, which is slow to start and can stall on Zen 3.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  target_compile_options(meshcomm PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-mstringop-strategy=libcall>)
endif()
target_include_directories(meshcomm PUBLIC $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>
                                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(meshcomm
  PUBLIC absl::hash absl::inlined_vector absl::span absl::status absl::statusor absl::strings absl::time
  PRIVATE absl::cleanup absl::flat_hash_map absl::str_format spdlog::spdlog Threads::Threads
          $<BUILD_INTERFACE:Asio::Asio> $<BUILD_INTERFACE:xxHash::xxhash>
          $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

# Only Highway's headers: see core/dispatch.h.
target_include_directories(meshcomm SYSTEM PRIVATE $<TARGET_PROPERTY:hwy::hwy,INTERFACE_INCLUDE_DIRECTORIES>)

include(Precompiled)
target_precompile_headers(meshcomm PRIVATE ${MESHCOMM_COMMON_HEADERS})

include(Cuda)
include(Gloo)
include(Folders)
meshcomm_folder(core)
meshcomm_folder(rendezvous)
meshcomm_folder(backends)
meshcomm_folder(collectives)
meshcomm_folder(mesh)
meshcomm_folder(dtensor)
meshcomm_folder(checkpoint)
meshcomm_folder(tools)
meshcomm_link_into_include_tree(meshcomm.h)
install(FILES meshcomm.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/meshcomm)

if(MESHCOMM_BUILD_PROGRAMS)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
if(MESHCOMM_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(PROJECT_IS_TOP_LEVEL OR MESHCOMM_BUILD_PROGRAMS OR MESHCOMM_BUILD_TESTS)
  add_subdirectory(tests/conformance)
endif()
include(Package)
