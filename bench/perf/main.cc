// Built once for each *_perf program, whose name is PROGRAM.
#include "bench/perf/driver.h"

int main(int argc, char** argv) { return meshcomm::bench::perf_main(PROGRAM, argc, argv); }
