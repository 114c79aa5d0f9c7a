# Parsing these takes longer than compiling most of our files.
set(MESHCOMM_COMMON_HEADERS
  algorithm atomic condition_variable filesystem functional map memory mutex optional set thread variant vector
  absl/container/flat_hash_map.h absl/container/inlined_vector.h absl/status/statusor.h absl/strings/str_cat.h
  absl/strings/str_format.h absl/strings/str_join.h absl/time/clock.h)
list(TRANSFORM MESHCOMM_COMMON_HEADERS REPLACE ".+" "$<$<COMPILE_LANGUAGE:CXX>:<\\0$<ANGLE-R>>")
