meshcomm_sources(
  PUBLIC_HEADERS dtensor.h layout.h placement.h plan.h state_dict.h
  SOURCES
    cut.cc
    dtensor.cc
    executor.cc
    layout.cc
    lowering.cc
    pairing.cc
    placement.cc
    plan.cc
    program.cc
    route.cc
    state_dict.cc
    tiling.cc
    verdict.cc)
