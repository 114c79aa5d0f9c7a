# Headers sit beside their sources, and a link in the build tree makes them "meshcomm/FOLDER/NAME.h".
function(meshcomm_link_into_include_tree name)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include/meshcomm)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${name} ${PROJECT_BINARY_DIR}/include/meshcomm/${name} SYMBOLIC)
endfunction()

macro(meshcomm_folder name)
  meshcomm_link_into_include_tree(${name})
  add_subdirectory(${name})
endmacro()

# Adds the current folder's files to the library. Only PUBLIC_HEADERS are installed.
function(meshcomm_sources)
  cmake_parse_arguments(arg "" "" "PUBLIC_HEADERS;SOURCES" ${ARGN})
  target_sources(meshcomm PRIVATE ${arg_SOURCES})
  file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_SOURCE_DIR})
  if(arg_PUBLIC_HEADERS)
    install(FILES ${arg_PUBLIC_HEADERS} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/meshcomm/${folder})
  endif()
endfunction()
