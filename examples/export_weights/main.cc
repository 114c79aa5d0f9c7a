// Loads a model onto a pp x tp mesh, exports every weight to every rank, and compares each with the file.
//
//   meshcomm run -n 8 export_weights MODEL --mesh pp=2,tp=4
//
// pipeline.cc has the calls that a framework would make. This file has the command line and the report.
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/program.h"
#include "pipeline.h"

namespace export_weights {
namespace {

using namespace meshcomm;

struct Arguments {
  std::optional<std::string> model;
  std::string mesh = "pp=2,tp=2";
  std::string help;  // Set if that is all that was asked for.
};

absl::StatusOr<Arguments> parse_arguments(int argc, char** argv) {
  Arguments arguments;
  CLI::App app("Loads a model onto a pp x tp mesh, exports every weight to every rank and compares it with the file.",
               "export_weights");
  app.add_option("MODEL", arguments.model,
                 "A .safetensors file or a Hugging Face directory; by default a generated one");
  app.add_option("--mesh", arguments.mesh, "Pipeline stages, and tensor-parallel ranks in each")->capture_default_str();
  app.footer("Start one process for each rank of the mesh: meshcomm run -n 4 export_weights");
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    arguments.help = app.help();
  } catch (const CLI::ParseError& error) {
    return absl::InvalidArgumentError(absl::StrCat(error.what(), ". See --help."));
  }
  return arguments;
}

std::string size_text(double bytes) {
  if (bytes >= 1e9) return absl::StrFormat("%.2f GB", bytes / 1e9);
  return bytes >= 1e6 ? absl::StrFormat("%.1f MB", bytes / 1e6) : absl::StrFormat("%.1f kB", bytes / 1e3);
}

// A bar on a terminal, and a line for each quarter in a log.
void show_progress(std::ostream& out, size_t done, size_t total) {
  constexpr size_t kBarWidth = 40;
  const std::string count = absl::StrCat(done, "/", total, " weights");
  if (isatty(STDOUT_FILENO) != 0) {
    const std::string bar(done * kBarWidth / total, '#');
    out << absl::StrFormat("\rExporting   [%-*s] %s%s", kBarWidth, bar, count, done == total ? "\n" : "") << std::flush;
  } else if (done * 4 / total != (done - 1) * 4 / total) {
    out << "Exporting   " << count << '\n' << std::flush;
  }
}

// What each rank works out alone, before any of them depends on another.
struct Job {
  std::vector<MeshDim> dims;
  std::optional<GeneratedModel> generated;
  std::filesystem::path path;
  StateDict model;
  StoredBytes stored;
};

absl::StatusOr<Job> prepare(const Arguments& arguments, int world_size) {
  Job job;
  MESHCOMM_ASSIGN_OR_RETURN(job.dims, examples::pipeline_dims(arguments.mesh, world_size));
  if (!arguments.model) {
    MESHCOMM_ASSIGN_OR_RETURN(job.generated, GeneratedModel::create());
  }
  job.path = job.generated ? job.generated->path() : std::filesystem::path(*arguments.model);
  MESHCOMM_ASSIGN_OR_RETURN(job.model, checkpoint::describe(job.path));
  if (job.model.empty()) return absl::InvalidArgumentError(absl::StrCat(job.path.string(), " holds no tensors."));
  MESHCOMM_ASSIGN_OR_RETURN(job.stored, StoredBytes::open(job.path));
  for (const auto& [name, tensor] : job.model) {
    if (job.stored.has_whole(name, std::get<Tensor>(tensor).nbytes())) continue;
    return absl::InvalidArgumentError(absl::StrCat("no file of ", job.path.string(), " has all of ", name,
                                                   " to compare with. Run `meshcomm checkpoint merge` on it first."));
  }
  return job;
}

absl::Status run(const World& world, const Arguments& arguments, std::ostream& out) {
  const absl::StatusOr<Job> job = prepare(arguments, world.size());
  MESHCOMM_RETURN_IF_ERROR(world.group().agree(job.status()));
  MESHCOMM_ASSIGN_OR_RETURN(const DeviceMesh mesh, DeviceMesh::create(world, job->dims));
  MESHCOMM_ASSIGN_OR_RETURN(const ProcessGroup stages, mesh.group("pp"));
  const std::vector<Weight> weights = partition(job->model, stages.size());

  double model_bytes = 0;
  for (const auto& [name, tensor] : job->model) model_bytes += std::get<Tensor>(tensor).nbytes();
  const auto split = std::count_if(weights.begin(), weights.end(), [](const Weight& w) { return w.split.has_value(); });
  out << "Model       " << arguments.model.value_or("a generated one of GPT-2's shape") << "\n"
      << "Weights     " << weights.size() << " (" << size_text(model_bytes) << "), " << split
      << " of them split over tp" << '\n'
      << std::flush;

  const absl::Time start = absl::Now();
  MESHCOMM_ASSIGN_OR_RETURN(const StateDict stage, load_stage(mesh, weights, job->path));
  out << absl::StrFormat("Loaded      in %.3f s", absl::ToDoubleSeconds(absl::Now() - start)) << '\n' << std::flush;

  const auto on_progress = [&](size_t done) { show_progress(out, done, weights.size()); };
  MESHCOMM_ASSIGN_OR_RETURN(const Exported exported, export_all(mesh, weights, stage, job->stored, on_progress));
  const double seconds = absl::ToDoubleSeconds(exported.time);
  out << "Mesh        " << mesh.grid() << " on " << (world.device().is_cuda() ? "GPUs" : "the CPU") << "\n"
      << "Moved       " << size_text(exported.bytes_moved) << " between ranks\n"
      << absl::StrFormat("Time        %.3f s, without the comparisons\n", seconds) << "Throughput  "
      << size_text(exported.bytes_moved / seconds) << "/s\n"
      << "Passed      every rank got every weight, byte for byte as in the file" << '\n'
      << std::flush;
  return absl::OkStatus();
}

absl::Status run_command(const World& world, int argc, char** argv, std::ostream& out) {
  const absl::StatusOr<Arguments> arguments = parse_arguments(argc, argv);
  MESHCOMM_RETURN_IF_ERROR(world.group().agree(arguments.status()));
  out << arguments->help;
  return arguments->help.empty() ? run(world, *arguments, out) : absl::OkStatus();
}

}  // namespace
}  // namespace export_weights

int main(int argc, char** argv) {
  return examples::run_on_every_rank("export_weights", {}, [&](const meshcomm::World& world, std::ostream& out) {
    return export_weights::run_command(world, argc, argv, out);
  });
}
