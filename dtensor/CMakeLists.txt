meshcomm_sources(PUBLIC_HEADERS dtensor.h layout.h placement.h plan.h state_dict.h)
