meshcomm_sources(SOURCES
  arena.cc
  distance.cc
  endpoint.cc
  mapped_collectives.cc
  mover.cc
  numa.cc
  piped_collectives.cc
  point_to_point.cc
  shared_memory.cc
  shm_communicator.cc
  traded_collectives.cc)
# Without it, x86 compilers turn a prefetch for writing into one for reading.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  set(prefetching mapped_collectives.cc piped_collectives.cc point_to_point.cc shm_communicator.cc
    traded_collectives.cc)
  set_property(SOURCE ${prefetching} TARGET_DIRECTORY meshcomm APPEND PROPERTY COMPILE_OPTIONS -mprfchw)
  set_property(SOURCE ${prefetching} TARGET_DIRECTORY meshcomm PROPERTY SKIP_PRECOMPILE_HEADERS ON)
endif()
