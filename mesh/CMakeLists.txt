meshcomm_sources(PUBLIC_HEADERS device_mesh.h rank_grid.h SOURCES device_mesh.cc grid.cc rank_grid.cc)
