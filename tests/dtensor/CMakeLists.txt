meshcomm_test(dtensor layout_test.cc reference.cc)
