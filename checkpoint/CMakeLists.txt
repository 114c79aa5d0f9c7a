meshcomm_sources(PUBLIC_HEADERS checkpoint.h SOURCES
                     box_reader.cc checkpoint.cc hugging_face.cc input_file.cc json_walk.cc load_plan.cc safetensors.cc)
