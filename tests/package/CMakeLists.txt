set(name "package: an outside program builds against the installed package, and runs")
add_test(NAME ${name}
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR} -G ${CMAKE_GENERATOR}
                 -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}"
                 "-DCMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH}")
set_tests_properties(${name} PROPERTIES LABELS package TIMEOUT 300)
