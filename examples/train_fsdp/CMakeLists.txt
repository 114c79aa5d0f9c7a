add_executable(train_fsdp main.cc network.cc)
target_link_libraries(train_fsdp PRIVATE examples_common)
