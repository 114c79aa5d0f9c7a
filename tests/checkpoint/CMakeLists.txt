add_library(meshcomm_test_files STATIC files.cc)
target_link_libraries(meshcomm_test_files PUBLIC meshcomm_test_support)

meshcomm_test(checkpoint box_reader_test.cc crash_test.cc damage_test.cc file_calls.cc formats_test.cc load_test.cc
              save_test.cc)
target_link_libraries(checkpoint_test PRIVATE meshcomm_test_files ${CMAKE_DL_LIBS})
set_source_files_properties(damage_test.cc PROPERTIES COMPILE_DEFINITIONS
                                                      VERSION_1_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/version_1")
meshcomm_test_on_simulator(checkpoint box_reader_test formats_test)

# For scripts/extras/checkpoint-pytorch.
add_executable(checkpoint_exchange exchange.cc)
target_link_libraries(checkpoint_exchange PRIVATE meshcomm::meshcomm)
