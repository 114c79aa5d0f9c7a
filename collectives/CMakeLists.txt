meshcomm_sources(PUBLIC_HEADERS op.h process_group.h world.h)
