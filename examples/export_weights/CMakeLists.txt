# All but main.cc, which the tests link too.
add_library(export_weights_job STATIC model_files.cc partition.cc pipeline.cc)
target_link_libraries(export_weights_job PUBLIC examples_common PRIVATE nlohmann_json::nlohmann_json)

add_executable(export_weights main.cc)
target_link_libraries(export_weights PRIVATE export_weights_job absl::str_format CLI11::CLI11)
install(TARGETS export_weights)
