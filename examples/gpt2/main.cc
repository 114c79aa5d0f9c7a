// Generates text with GPT-2, split over pipeline stages and tensor-parallel ranks.
//
//   meshcomm run -n 4 gpt2 --mesh pp=2,tp=2 --prompt "The meaning of life is"
//
// model.cc has the calls that a framework would make. This file has the command line and the report.
#include <cblas.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "common/program.h"
#include "model.h"
#include "tokenizer.h"

namespace gpt2 {
namespace {

using namespace meshcomm;

// Where scripts/get-gpt2 puts it.
std::string downloaded_model() {
  const auto variable = [](const char* name) { return std::string(std::getenv(name) ? std::getenv(name) : ""); };
  const std::string cache = variable("XDG_CACHE_HOME");
  return (cache.empty() ? variable("HOME") + "/.cache" : cache) + "/meshcomm/models/openai-community--gpt2";
}

// What each rank works out alone, before any of them depends on another.
struct Job {
  std::string model = downloaded_model(), mesh = "tp=-1", prompt;
  int count = 40;
  bool shows_ids = false;
  std::string help;  // Set if that is all that was asked for.

  std::vector<MeshDim> dims;
  Config config = {};
  Tokenizer tokenizer;
  std::vector<int> tokens;
};

absl::StatusOr<Job> prepare(int argc, char** argv, int world_size) {
  Job job;
  CLI::App app("Continues a text with GPT-2, always by the likeliest token, on a pp x tp mesh.", "gpt2");
  app.option_defaults()->always_capture_default();
  app.add_option("--prompt", job.prompt, "The text to continue");
  app.add_option("--tokens", job.count, "How many tokens to add, at most")->check(CLI::Range(1, 1 << 24));
  app.add_option("--mesh", job.mesh, "Pipeline stages, and tensor-parallel ranks in each, as in pp=2,tp=2");
  app.add_option("--model", job.model, "A Hugging Face directory");
  app.add_flag("--ids", job.shows_ids, "Print token ids in place of text");
  app.footer("Start one process for each rank of the mesh: meshcomm run -n 4 gpt2 --mesh pp=2,tp=2 --prompt Hello");
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    job.help = app.help();
    return job;
  } catch (const CLI::ParseError& error) {
    return absl::InvalidArgumentError(absl::StrCat(error.what(), ". See --help."));
  }
  MESHCOMM_ASSIGN_OR_RETURN(job.dims, examples::pipeline_dims(job.mesh, world_size));
  MESHCOMM_ASSIGN_OR_RETURN(job.config, read_config(job.model));
  MESHCOMM_ASSIGN_OR_RETURN(job.tokenizer, Tokenizer::load(job.model));
  MESHCOMM_ASSIGN_OR_RETURN(job.tokens, job.tokenizer.encode(job.prompt.empty() ? "<|endoftext|>" : job.prompt));
  return job;
}

// The prompt's pass is unlike the others, so the figures start when its token is out.
struct Progress {
  int tokens = 0;
  absl::Time first, last;
  absl::Duration communication_before;
};

absl::Status report(const DeviceMesh& mesh, const Model& model, const Progress& progress) {
  if (progress.tokens < 2) return absl::OkStatus();
  const absl::Duration time = progress.last - progress.first;
  const double mine = absl::FDivDuration(model.communication_time() - progress.communication_before, time);
  MESHCOMM_ASSIGN_OR_RETURN(const Tensor share, Tensor::from_vector<double>({mine}, {}));
  MESHCOMM_RETURN_IF_ERROR(mesh.world().group().all_reduce(share, ReduceOp::avg));
  if (mesh.world().rank() != GlobalRank(0)) return absl::OkStatus();
  std::cerr << absl::StrFormat("%d tokens on %s: %.1f tokens/s, %.1f%% of the time communicating or waiting\n",
                               progress.tokens, to_string(mesh.grid()),
                               (progress.tokens - 1) / absl::ToDoubleSeconds(time),
                               100 * *static_cast<const double*>(share.data()));
  return absl::OkStatus();
}

absl::Status run(const World& world, int argc, char** argv, std::ostream& out) {
  const absl::StatusOr<Job> job = prepare(argc, argv, world.size());
  MESHCOMM_RETURN_IF_ERROR(world.group().agree(job.status()));
  out << job->help;
  if (!job->help.empty()) return absl::OkStatus();
  MESHCOMM_ASSIGN_OR_RETURN(const DeviceMesh mesh, DeviceMesh::create(world, job->dims));
  MESHCOMM_ASSIGN_OR_RETURN(Model model, Model::load(mesh, job->model, job->config));

  Progress progress;
  MESHCOMM_RETURN_IF_ERROR(model.generate(job->tokens, job->count, [&](int token) {
    progress.last = absl::Now();
    if (++progress.tokens == 1) {
      progress.first = progress.last;
      progress.communication_before = model.communication_time();
      out << (job->shows_ids ? absl::StrJoin(job->tokens, " ") : job->prompt);
    }
    if (job->shows_ids) {
      out << ' ' << token;
    } else if (token != job->config.end_of_text) {
      out << job->tokenizer.decode(token);
    }
    out.flush();
  }));
  out << '\n' << std::flush;
  return report(mesh, model, progress);
}

}  // namespace
}  // namespace gpt2

int main(int argc, char** argv) {
  using namespace meshcomm;
  openblas_set_num_threads(1);  // The ranks are the parallelism.
  return examples::run_on_every_rank("gpt2", {.device = Device::cpu()}, [&](const World& world, std::ostream& out) {
    return gpt2::run(world, argc, argv, out);
  });
}
