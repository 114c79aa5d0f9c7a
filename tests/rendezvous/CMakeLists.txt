meshcomm_test(rendezvous control_plane_test.cc fuzz_target.cc fuzz_test.cc join_test.cc launchers_test.cc planes.cc
              start_up_test.cc)
