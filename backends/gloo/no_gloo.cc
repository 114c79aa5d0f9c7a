#include "meshcomm/backends/gloo/connections.h"

namespace meshcomm::internal::gloo {

bool is_available() { return false; }

std::unique_ptr<Interface> make_interface(const std::string&) { return nullptr; }

}  // namespace meshcomm::internal::gloo
