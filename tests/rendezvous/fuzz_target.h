#pragma once

#include <string>
#include <vector>

namespace meshcomm::test {

// Gives `bytes` to everything in rendezvous/ that reads what others wrote, and throws if a promise is broken.
void feed_rendezvous(const std::string& bytes);

// Well-formed inputs, to start mutating from.
std::vector<std::string> rendezvous_samples();

}  // namespace meshcomm::test
