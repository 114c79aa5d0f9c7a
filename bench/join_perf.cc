// How long jobs take to start.
//
//   join_perf launch LAUNCHER...   From starting `LAUNCHER... join_perf` to the end of the ranks' first collective.
//   join_perf clients COUNT        COUNT waiting processes, as hosts of 8, from a signal until all have joined.
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <iostream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "meshcomm/collectives/world.h"
#include "meshcomm/core/errors.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/join.h"
#include "meshcomm/rendezvous/meeting.h"
#include "meshcomm/rendezvous/sockets.h"
#include "meshcomm/tools/sessions.h"

namespace meshcomm::internal {
namespace {

constexpr int kLaunches = 21;
constexpr int kJoins = 5;
constexpr int kRanksPerHost = 8;
constexpr char kFinishMark[] = "finished at ";

// The same clock in every process of a host.
double now_ms() {
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

absl::Status measure(const std::string& what, int runs, absl::FunctionRef<absl::StatusOr<double>()> run) {
  std::vector<double> times(runs);
  for (double& time : times) {
    MESHCOMM_ASSIGN_OR_RETURN(time, run());
  }
  std::sort(times.begin(), times.end());
  absl::PrintF("%s: median %.1f ms, least %.1f, most %.1f, of %d runs\n", what, times[runs / 2], times.front(),
               times.back(), runs);
  return absl::OkStatus();
}

// Until all who could write have closed it.
std::string read_to_end(const FileDescriptor& pipe) {
  std::string text;
  char buffer[4096];
  for (ssize_t size = 0; (size = read(pipe.get(), buffer, sizeof(buffer))) > 0;) text.append(buffer, size);
  return text;
}

void report_finish(int descriptor) { dprintf(descriptor, "%s%.3f\n", kFinishMark, now_ms()); }

std::vector<double> finish_times(const std::string& output) {
  std::vector<double> times;
  for (absl::string_view line : absl::StrSplit(output, '\n')) {
    if (double time = 0; absl::ConsumePrefix(&line, kFinishMark) && absl::SimpleAtod(line, &time))
      times.push_back(time);
  }
  std::sort(times.begin(), times.end());
  return times;
}

// ---- Launching

absl::Status be_rank() {
  MESHCOMM_ASSIGN_OR_RETURN(const World world, World::from_env({.device = Device::cpu()}));
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor count, Tensor::from_vector<int>({1}, {1}));
  MESHCOMM_RETURN_IF_ERROR(world.group().all_reduce(count));
  report_finish(STDOUT_FILENO);
  return world.close();
}

absl::StatusOr<double> time_launch(std::vector<char*> command) {
  std::string program = std::filesystem::read_symlink("/proc/self/exe");
  std::string mode = "rank";
  command.insert(command.end(), {program.data(), mode.data(), nullptr});
  MESHCOMM_ASSIGN_OR_RETURN(Pipe output, make_pipe());
  const double start = now_ms();
  const pid_t launcher = fork();
  if (launcher < 0) return resource_error("start a process");
  if (launcher == 0) {
    dup2(output.writer.get(), STDOUT_FILENO);
    execvp(command[0], command.data());
    perror(command[0]);
    _exit(127);
  }
  output.writer = FileDescriptor();
  const std::vector<double> times = finish_times(read_to_end(output.reader));
  int status = 0;
  waitpid(launcher, &status, 0);
  if (status != 0 || times.empty()) return absl::UnavailableError("the job failed.");
  return times.back() - start;
}

// ---- Joining

// A pipe at which any number of processes wait until the parent opens it.
struct Gate {
  Pipe pipe;
  void open() { pipe.writer = FileDescriptor(); }
  void wait() {
    open();
    read_to_end(pipe.reader);
  }
};

[[noreturn]] void be_client(int rank, int size, int port, Gate& start, Gate& end, FileDescriptor report) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  end.open();
  start.wait();
  const Joined plane = join_at(host_and_port("127.0.0.1", port), GlobalRank(rank), size,
                               {.host_id = std::to_string(rank / kRanksPerHost)}, absl::Minutes(2));
  if (plane.ok()) report_finish(report.get());
  if (rank == 0 && !plane.ok()) std::cerr << plane.status() << "\n";
  if (rank == 0 && plane.ok()) {
    const absl::Span<const Member> members = (*plane)->members();
    dprintf(report.get(), "table %zu\n", encode_table({.members = {members.begin(), members.end()}}).size());
  }
  report = FileDescriptor();
  end.wait();
  _exit(0);
}

absl::StatusOr<double> time_join(int size, size_t& table_bytes) {
  const FileDescriptor port = hold_port(Endpoint::loopback(0));
  const int number = Endpoint::near_end(port).port();
  Gate start;
  Gate end;
  MESHCOMM_ASSIGN_OR_RETURN(start.pipe, make_pipe());
  MESHCOMM_ASSIGN_OR_RETURN(end.pipe, make_pipe());
  MESHCOMM_ASSIGN_OR_RETURN(Pipe reports, make_pipe());
  for (int rank = 0; rank < size; ++rank) {
    const pid_t client = fork();
    if (client < 0) return resource_error("start a process");
    if (client == 0) be_client(rank, size, number, start, end, std::move(reports.writer));
  }
  reports.writer = FileDescriptor();
  const double opened = now_ms();
  start.open();
  const std::string output = read_to_end(reports.reader);
  end.open();
  while (wait(nullptr) > 0) continue;

  const std::vector<double> times = finish_times(output);
  if (std::ssize(times) != size) return absl::UnavailableError("not all clients joined.");
  table_bytes = std::stoul(output.substr(output.find("table ") + 6));
  return times.back() - opened;
}

absl::Status measure_clients(int size) {
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  size_t table_bytes = 0;
  MESHCOMM_RETURN_IF_ERROR(
      measure(absl::StrCat(size, " clients joining"), kJoins, [&] { return time_join(size, table_bytes); }));
  absl::PrintF("member table: %d bytes, %d for each rank\n", table_bytes, table_bytes / size);
  return absl::OkStatus();
}

absl::Status run(const std::vector<char*>& words) {
  const std::string mode = words.empty() ? "" : words[0];
  if (mode == "rank") return be_rank();
  if (mode == "launch" && words.size() > 1) {
    return measure("launch to first collective", kLaunches, [&] {
      return time_launch({words.begin() + 1, words.end()});
    });
  }
  int size = 0;
  if (mode == "clients" && words.size() == 2 && absl::SimpleAtoi(words[1], &size) && size > 1 &&
      size <= kMaxWorldSize) {
    return measure_clients(size);
  }
  return absl::InvalidArgumentError(
      "usage: `join_perf launch meshcomm run -n 4`, with any launcher, or `join_perf clients 1024`, from 2 to 65536.");
}

}  // namespace
}  // namespace meshcomm::internal

int main(int argc, char** argv) {
  const absl::Status status = meshcomm::internal::run({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << "join_perf: " << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
