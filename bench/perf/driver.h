// What the *_perf programs share.
#pragma once

namespace meshcomm::bench {

struct Collective;

int perf_main(const Collective& collective, int argc, char** argv);
int perf_main(const char* program, int argc, char** argv);

}  // namespace meshcomm::bench
