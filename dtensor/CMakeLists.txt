meshcomm_sources(
  PUBLIC_HEADERS dtensor.h layout.h placement.h plan.h state_dict.h
  SOURCES
    cut.cc
    layout.cc
    placement.cc
    tiling.cc)
