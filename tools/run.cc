// `meshcomm run`: its flags, and what it says when the job is over.
#include <iostream>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/rendezvous/launcher.h"
#include "meshcomm/rendezvous/sockets.h"
#include "meshcomm/tools/flags.h"
#include "meshcomm/tools/job.h"

namespace meshcomm::internal {
namespace {

constexpr int kTorchrunPort = 29500;
// A cut link takes this long to find, and the ranks should be the ones to report it.
constexpr absl::Duration kReportTimeAcrossNodes = absl::Seconds(5);

class RunHelp : public CLI::Formatter {
  std::string make_usage(const CLI::App* /*app*/, std::string name) const override {
    return "Usage: " + name + " -n N PROGRAM [ARGS...]\n";
  }
};

// Numbers are taken as text, since CLI11 would read 010 as 8.
struct RunFlags {
  std::string count;
  std::string nodes = "1";
  std::string node_rank = "0";
  std::string port = "0";
  std::string restarts = "0";
};

void add_flags(CLI::App& app, RunFlags& flags, JobSpec& job) {
  const auto add = [&](const char* names, std::string& text, const char* type, const char* help) {
    app.add_option(names, text, help)->type_name(type)->take_last();
  };
  add("-n,--nproc-per-node,--nproc_per_node", flags.count, "N", "How many ranks to start on this node");
  add("--nnodes", flags.nodes, "N", "How many nodes the job has. Run this command on each. Default: 1");
  add("--node-rank,--node_rank", flags.node_rank, "N", "Which of them this is, from 0. Default: 0");
  add("--master-addr,--master_addr", job.master_address, "HOST", "Node 0's name or address. Default: 127.0.0.1");
  add("--master-port,--master_port", flags.port, "PORT", "A port there. Default: 29500, or a free one on one node");
  add("--max-restarts,--max_restarts", flags.restarts, "N", "How often to restart all ranks after a failure");
  app.add_flag("--tag-output,--tag_output", job.tag_output, "Put its rank before each line that a rank prints");
  app.add_flag("--bind-to-cores,--bind_to_cores", job.bind_to_cores, "Give each rank its own share of the cores");
}

absl::Status read_number(const std::string& flag, const std::string& text, int least, int most, int& value) {
  if (absl::SimpleAtoi(text, &value) && value >= least && value <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(flag, " is \"", text, "\". Give a whole number from ", least, " to ", most));
}

absl::Status apply_flags(const CLI::App& app, const RunFlags& flags, JobSpec& job) {
  if (app.count("-n") > 0) {
    MESHCOMM_RETURN_IF_ERROR(read_number("--nproc-per-node or -n", flags.count, 1, kMaxJobSize, job.size));
  } else if (app.count("--nnodes") == 0) {
    return absl::InvalidArgumentError("give the number of ranks before the program, as in -n 4");
  }
  // torchrun also takes a range, which is accepted when it is of one number.
  const std::pair<std::string, std::string> range = absl::StrSplit(flags.nodes, absl::MaxSplits(':', 1));
  const std::string& nodes = range.first == range.second ? range.first : flags.nodes;
  MESHCOMM_RETURN_IF_ERROR(read_number("--nnodes", nodes, 1, kMaxWorldSize, job.node_count));
  if (const absl::Status read = read_number("--node-rank", flags.node_rank, 0, job.node_count - 1, job.node_rank);
      !read.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(read.message(), ", as --nnodes is ", job.node_count));
  }
  MESHCOMM_RETURN_IF_ERROR(read_number("--max-restarts", flags.restarts, 0, INT32_MAX, job.max_restarts));
  job.master_port = job.node_count > 1 ? kTorchrunPort : 0;
  if (app.count("--master-port") > 0) {
    MESHCOMM_RETURN_IF_ERROR(
        read_number("--master-port", flags.port, job.node_count > 1 ? 1 : 0, UINT16_MAX, job.master_port));
  }
  absl::StripAsciiWhitespace(&job.master_address);
  if (!tidy_host(job.master_address)) {
    return absl::InvalidArgumentError("--master-addr is \"" + job.master_address +
                                      "\". Give a host name or an IP address alone; the port goes in --master-port");
  }
  if (job.node_count > 1) job.report_time = kReportTimeAcrossNodes;
  return absl::OkStatus();
}

void say(const std::string& text) { std::cerr << "meshcomm run: " + text + "\n"; }

// As a shell would give them.
int exit_code_for(const absl::Status& failure_to_start) {
  if (absl::IsNotFound(failure_to_start)) return 127;
  return absl::IsFailedPrecondition(failure_to_start) ? 126 : 1;
}

}  // namespace

int run_main(int argc, char** argv) {
  CLI::App app("Starts N copies of PROGRAM as the ranks of one job, and stops them all when one fails.",
               "meshcomm run");
  app.formatter(std::make_shared<RunHelp>());
  app.prefix_command();  // From PROGRAM on, nothing is ours.
  RunFlags flags;
  JobSpec job;
  add_flags(app, flags, job);
  if (const std::optional<int> exit_code = parse_flags(app, argc, argv)) return *exit_code;

  job.command = app.remaining();
  if (!job.command.empty() && job.command.front() == "--") {
    job.command.erase(job.command.begin());
  } else if (!job.command.empty() && job.command.front().starts_with('-')) {
    return usage_error(app, "there is no flag " + job.command.front());
  }
  if (const absl::Status applied = apply_flags(app, flags, job); !applied.ok()) {
    return usage_error(app, std::string(applied.message()));
  }
  if (job.command.empty()) return usage_error(app, "give the program to run");
  job.on_restart = [&](const JobResult& failed, int restart) {
    say(absl::StrCat(failed.describe(), " Restart ", restart, " of ", job.max_restarts, "."));
  };

  const absl::StatusOr<JobResult> result = run_job(job);
  if (!result.ok()) {
    say(std::string(result.status().message()));
    return exit_code_for(result.status());
  }
  if (result->exit_code() != 0) say(result->describe());
  return result->exit_code();
}

}  // namespace meshcomm::internal
