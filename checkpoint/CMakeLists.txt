meshcomm_sources(
  PUBLIC_HEADERS checkpoint.h
  SOURCES
    box_reader.cc
    catalogue.cc
    catalogue_reader.cc
    checked_file.cc
    checkpoint.cc
    holdings.cc
    host_stage.cc
    hugging_face.cc
    input_file.cc
    json_walk.cc
    load_plan.cc
    manifest.cc
    output_file.cc
    partial_directory.cc
    running_checksum.cc
    running_checksum_avx2.cc
    safetensors.cc
    save.cc
    save_plan.cc
    series.cc
    shard_writer.cc)
set_source_files_properties(running_checksum.cc running_checksum_avx2.cc TARGET_DIRECTORY meshcomm
                            PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS "-O2;-funroll-loops")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_property(SOURCE running_checksum_avx2.cc TARGET_DIRECTORY meshcomm APPEND PROPERTY COMPILE_OPTIONS -mavx2)
endif()
