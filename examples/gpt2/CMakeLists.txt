find_package(OpenBLAS CONFIG QUIET)
find_package(ICU QUIET COMPONENTS uc i18n)
if(NOT OpenBLAS_FOUND OR NOT ICU_FOUND)
  message(STATUS "Leaving out examples/gpt2, which needs OpenBLAS and ICU (libopenblas-dev, libicu-dev)")
  return()
endif()

# All but main.cc, which the tests link too.
add_library(gpt2_model STATIC arithmetic.cc model.cc model_files.cc tokenizer.cc)
target_include_directories(gpt2_model SYSTEM PUBLIC ${OpenBLAS_INCLUDE_DIRS})
target_link_libraries(gpt2_model PUBLIC meshcomm::meshcomm absl::flat_hash_map ${OpenBLAS_LIBRARIES}
                                 PRIVATE ICU::i18n ICU::uc nlohmann_json::nlohmann_json)

add_executable(gpt2 main.cc)
target_link_libraries(gpt2 PRIVATE gpt2_model examples_common absl::str_format CLI11::CLI11)
install(TARGETS gpt2)
