meshcomm_sources(
  PUBLIC_HEADERS call_options.h device.h dtype.h rank.h shape.h status_macros.h tensor.h work.h
  SOURCES
    box_copy.cc
    bulk_copy.cc
    device.cc
    dtype.cc
    hash.cc
    instruction_set.cc
    json_text.cc
    local_ops.cc
    log.cc
    memory_traits.cc
    overlap.cc
    rank.cc
    rank_lists.cc
    reduction.cc
    settings.cc
    shape.cc
    spacing.cc
    tensor.cc
    tensor_copy.cc
    work.cc)
add_subdirectory(cuda)
if(dlpack_FOUND)
  meshcomm_sources(PUBLIC_HEADERS dlpack.h SOURCES dlpack.cc)
  target_link_libraries(meshcomm PRIVATE $<BUILD_INTERFACE:dlpack::dlpack>)
endif()
# A fused multiply-add would make a complex product's bits depend on the processor.
set_source_files_properties(reduction.cc TARGET_DIRECTORY meshcomm PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
# Unoptimised, these loops make large tests crawl; with UBSan's checks inlined, they take many minutes to compile.
set_property(SOURCE bulk_copy.cc reduction.cc TARGET_DIRECTORY meshcomm APPEND
             PROPERTY COMPILE_OPTIONS -O3 -fno-sanitize=undefined)
set_source_files_properties(bulk_copy.cc reduction.cc TARGET_DIRECTORY meshcomm PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
