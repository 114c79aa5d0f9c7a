meshcomm_sources(SOURCES network.cc rounds.cc tiered_collectives.cc tiered_communicator.cc waiter.cc)
