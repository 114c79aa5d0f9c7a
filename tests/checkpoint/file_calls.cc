#include "tests/checkpoint/file_calls.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <cstdio>

namespace meshcomm::test {
namespace {

namespace fs = std::filesystem;

struct Interception {
  std::string root;
  Interceptor interceptor;
  bool of_opens;
};
std::atomic<const Interception*> current = nullptr;

// The path is `relative` to `descriptor`, if that is one.
template <typename Function, typename... Arguments>
auto pass_on(const char* name, int descriptor, const char* relative, Arguments... arguments) {
  const auto real = reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
  const Interception* const interception = current;
  if (interception == nullptr || interception->of_opens != (std::string_view(name) == "open"))
    return real(arguments...);
  std::error_code ignored;
  fs::path path =
      descriptor < 0 ? fs::path() : fs::read_symlink("/proc/self/fd/" + std::to_string(descriptor), ignored);
  if (relative != nullptr) path /= relative;
  if (!path.string().starts_with(interception->root)) return real(arguments...);
  return static_cast<decltype(real(arguments...))>(
      interception->interceptor({name, path, [&] { return real(arguments...); }}));
}

void intercept(Interception interception) {
  static std::vector<std::unique_ptr<Interception>> all;  // Another thread may still be in an earlier one.
  current = all.emplace_back(std::make_unique<Interception>(std::move(interception))).get();
}

}  // namespace

void intercept_file_calls(const fs::path& root, Interceptor interceptor) {
  intercept({fs::canonical(root), std::move(interceptor), false});
}

void intercept_opens(const fs::path& root, Interceptor interceptor) {
  intercept({fs::canonical(root), std::move(interceptor), true});
}

}  // namespace meshcomm::test

using meshcomm::test::pass_on;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int mkdir(const char* path, mode_t mode) noexcept { return pass_on<decltype(mkdir)>("mkdir", -1, path, path, mode); }
int unlink(const char* path) noexcept { return pass_on<decltype(unlink)>("unlink", -1, path, path); }
int rename(const char* from, const char* to) noexcept {
  return pass_on<decltype(rename)>("rename", -1, from, from, to);
}
int fsync(int file) { return pass_on<decltype(fsync)>("fsync", file, nullptr, file); }
ssize_t pwrite(int file, const void* data, size_t bytes, off_t offset) {
  return pass_on<decltype(pwrite)>("pwrite", file, nullptr, file, data, bytes, offset);
}
int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return pass_on<decltype(open)>("open", -1, path, path, flags, mode);
}
int openat(int directory, const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const mode_t mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  using Function = decltype(openat);
  if ((flags & O_CREAT) == 0) return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, "openat"))(directory, path, flags);
  return pass_on<Function>("openat", directory, path, directory, path, flags, mode);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
