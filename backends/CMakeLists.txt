meshcomm_sources()
