meshcomm_sources(SOURCES no_cuda.cc)
