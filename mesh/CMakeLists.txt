meshcomm_sources(PUBLIC_HEADERS device_mesh.h rank_grid.h SOURCES grid.cc rank_grid.cc)
