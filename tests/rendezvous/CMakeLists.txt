meshcomm_test(rendezvous control_plane_test.cc join_test.cc planes.cc)
