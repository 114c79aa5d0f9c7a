meshcomm_sources(
  PUBLIC_HEADERS nccl_access.h op.h process_group.h world.h
  SOURCES
    batch.cc
    channel.cc
    flight_recorder.cc
    group_health.cc
    op_checks.cc
    post_office.cc
    process_group.cc
    refusal_ledger.cc
    roster.cc
    set_up.cc
    side_work.cc
    task_queue.cc
    trace_file.cc
    trace_writer.cc
    wait_graph.cc
    wait_watch.cc
    world.cc
    world_state.cc)
if(MESHCOMM_WITH_CUDA)
  meshcomm_sources(SOURCES chain_audit.cc cuda_path.cc nvtx_range.cc)
else()
  meshcomm_sources(SOURCES no_cuda_path.cc no_nvtx_range.cc)
endif()
# Pairing up scalar loads of what was just stored stalls the processor, which shows in a small call.
set_property(SOURCE channel.cc op_checks.cc process_group.cc ../backends/shm/piped_collectives.cc
                    ../backends/shm/shm_communicator.cc ../backends/shm/traded_collectives.cc
             TARGET_DIRECTORY meshcomm APPEND PROPERTY COMPILE_OPTIONS -fno-tree-slp-vectorize)
