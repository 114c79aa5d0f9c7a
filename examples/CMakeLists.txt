add_library(examples_common STATIC common/program.cc)
target_include_directories(examples_common PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(examples_common PUBLIC meshcomm::meshcomm PRIVATE absl::str_format)

add_subdirectory(export_weights)
add_subdirectory(train_fsdp)
add_subdirectory(gpt2)
