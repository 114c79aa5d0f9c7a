meshcomm_test(core settings_test.cc)
