#include "meshcomm/rendezvous/fork_guard.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>

#include <cerrno>
#include <mutex>
#include <vector>

namespace meshcomm::internal {
namespace {

// Closing a socket does not strike it off: an entry counts only while its descriptor still has that inode.
struct SocketRegister {
  std::mutex mutex;           // Held across fork(), so that no socket is open and not yet entered.
  std::vector<ino_t> inodes;  // By descriptor.
};

ino_t socket_inode(int descriptor) {
  struct stat status = {};
  return fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

// The numbers stay taken, since the objects that own them live on in the child.
void disown_in_child(std::vector<ino_t>& inodes) {
  int placeholder = -1;
  for (int descriptor = 0; descriptor < std::ssize(inodes); ++descriptor) {
    if (inodes[descriptor] == 0 || socket_inode(descriptor) != inodes[descriptor]) continue;
    if (placeholder < 0) placeholder = open("/", O_PATH | O_CLOEXEC);
    if (dup3(placeholder, descriptor, O_CLOEXEC) < 0) close(descriptor);
  }
  if (placeholder >= 0) close(placeholder);
  inodes.clear();
}

SocketRegister& socket_register() {
  static auto* const sockets = new SocketRegister;  // Never destroyed: control threads may outlive main().
  return *sockets;
}

void hook_into_fork() {
  pthread_atfork([] { socket_register().mutex.lock(); }, [] { socket_register().mutex.unlock(); },
                 [] {
                   disown_in_child(socket_register().inodes);
                   socket_register().mutex.unlock();
                 });
}

}  // namespace

FileDescriptor open_for_this_process(absl::FunctionRef<int()> open) {
  static pthread_once_t hooked = PTHREAD_ONCE_INIT;
  pthread_once(&hooked, hook_into_fork);
  SocketRegister& sockets = socket_register();
  const std::scoped_lock lock(sockets.mutex);
  FileDescriptor socket(open());
  if (!socket.valid()) return socket;
  if (socket.get() >= std::ssize(sockets.inodes)) sockets.inodes.resize(socket.get() + 1);
  sockets.inodes[socket.get()] = socket_inode(socket.get());
  return socket;
}

}  // namespace meshcomm::internal
