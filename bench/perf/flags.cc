#include "bench/perf/flags.h"

#include <CLI/CLI.hpp>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace meshcomm::bench {
namespace {

constexpr std::pair<DType, const char*> kNcclTypes[] = {
    {DType::int8, "int8"},         {DType::uint8, "uint8"},          {DType::int32, "int32"},
    {DType::uint32, "uint32"},     {DType::int64, "int64"},          {DType::uint64, "uint64"},
    {DType::float16, "half"},      {DType::float32, "float"},        {DType::float64, "double"},
    {DType::bfloat16, "bfloat16"}, {DType::float8_e4m3fn, "f8e4m3"}, {DType::float8_e5m2, "f8e5m2"}};

constexpr const char* kNcclReductions[] = {"sum", "prod", "min", "max", "avg"};  // In the order of ReduceOp.

struct FixedFlag {
  const char* names;
  int value;
};

// Scripts written for nccl-tests pass these. They are taken at the one value that describes what runs here.
constexpr FixedFlag kFixedFlags[] = {{"-t,--nthreads", 1},          {"-g,--ngpus", 1},
                                     {"-p,--parallel_init", 0},     {"-y,--stream_null", 0},
                                     {"-G,--cudagraph", 0},         {"-R,--local_register", 0},
                                     {"-x,--cta_policy", 0},        {"-D,--device_implementation", 0},
                                     {"-V,--device_cta_count", 16}, {"-C,--report_cputime", 0},
                                     {"-S,--report_timestamps", 0}, {"-M", 0},
                                     {"-I,--per_iter_timing", 0},   {"-K,--per_iter_skip", 0}};

void add_size(CLI::App& app, const char* names, int64_t& bytes, const char* help) {
  const auto read = [&bytes](uint64_t value) { bytes = static_cast<int64_t>(value); };
  app.add_option_function<uint64_t>(names, read, help)
      ->transform(CLI::AsSizeValue(false).description(""))
      ->check(CLI::Range(uint64_t{0}, uint64_t{1} << 50).description(""))
      ->type_name("SIZE")
      ->default_str(absl::StrCat(bytes >> 20, "M"));
}

template <typename T>
void add_number(CLI::App& app, const char* names, T& value, T least, T most, const char* help) {
  app.add_option(names, value, help)->check(CLI::Range(least, most).description(""))->capture_default_str();
}

void add_fixed_flags(CLI::App& app) {
  for (const FixedFlag& flag : kFixedFlags) {
    const auto check = [&flag](int value) {
      if (value == flag.value) return;
      throw CLI::ValidationError(flag.names, absl::StrCat("only ", flag.value, " is supported."));
    };
    app.add_option_function<int>(flag.names, check, absl::StrCat("Only ", flag.value))->group("Fixed");
  }
}

std::vector<DType> read_dtypes(const std::string& text) {
  std::vector<DType> dtypes;
  if (absl::EqualsIgnoreCase(text, "all")) {
    for (const auto& type : kNcclTypes) dtypes.push_back(type.first);
    return dtypes;
  }
  const absl::StatusOr<DType> dtype = parse_dtype(text);
  if (!dtype.ok()) throw CLI::ValidationError("--datatype", std::string(dtype.status().message()));
  return {*dtype};
}

std::vector<ReduceOp> read_reductions(const std::string& text) {
  std::vector<ReduceOp> reductions;
  for (int index = 0; index < std::ssize(kNcclReductions); ++index) {
    if (text == "all" || text == kNcclReductions[index]) reductions.push_back(static_cast<ReduceOp>(index));
  }
  if (reductions.empty()) throw CLI::ValidationError("--op", "meshcomm has no " + text + ".");
  return reductions;
}

}  // namespace

std::string type_name(DType dtype) {
  for (const auto& type : kNcclTypes) {
    if (type.first == dtype) return type.second;
  }
  return to_string(dtype);
}

std::string reduction_name(ReduceOp reduce) { return kNcclReductions[static_cast<int>(reduce)]; }

std::variant<Flags, EarlyExit> parse_flags(const std::string& program, bool reduces, int argc, char** argv) {
  constexpr int kMany = 1'000'000'000;
  Flags flags;
  std::string datatype = "float", reduce = "sum", memory = "world";
  CLI::App app("Times a collective and checks its data. Run it as: meshcomm run -n N " + program + " FLAGS", program);
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  add_size(app, "-b,--minbytes", flags.min_bytes, "First size; K, M and G are powers of 1024");
  add_size(app, "-e,--maxbytes", flags.max_bytes, "Last size");
  add_size(app, "-i,--stepbytes", flags.step_bytes, "Added to each size");
  add_number<int64_t>(app, "-f,--stepfactor", flags.step_factor, 1, 1024, "Multiplies each size instead, when above 1");
  add_number(app, "-n,--iters", flags.iterations, 1, kMany, "Timed iterations");
  add_number(app, "-w,--warmup_iters", flags.warm_up_iterations, 0, kMany, "Untimed iterations before them");
  add_number(app, "-m,--agg_iters", flags.aggregated, 1, kMany, "Calls in each iteration");
  add_number(app, "-N,--run_cycles", flags.cycles, 0, kMany, "Passes over the sizes; 0 is endless");
  add_number(app, "-c,--check", flags.checks, 0, kMany, "Calls whose data is checked, at each size");
  add_number(app, "-T,--timeout", flags.timeout_seconds, 0, kMany, "Seconds for each call; 0 leaves the world's");
  add_number(app, "-r,--root", flags.root, -1, kMany, "Group rank of the root; -1 for each");
  add_number(app, "-u,--unalign", flags.unalign, 0, 4096, "Elements by which the buffers are shifted");
  add_number(app, "-a,--average", flags.average, 0, 3, "Time shown: 0 rank 0's, 1 mean, 2 min, 3 max");
  add_number(app, "-z,--blocking", flags.blocking, 0, 3, "On GPUs, above 0 waits for each call to end");
  app.add_option("-d,--datatype", datatype, "A dtype, or all")->capture_default_str();
  app.add_option("-o,--op", reduce, "The reduction, if there is one")
      ->transform(CLI::IsMember({"sum", "prod", "max", "min", "avg", "mulsum", "all"}, CLI::ignore_case));
  app.add_option("-J,--output_file", flags.output_file, "Also write the results to this JSON file");
  app.add_option("--memory", memory, "Tensors from World::empty, or from Tensor::empty")
      ->transform(CLI::IsMember({"world", "plain"}, CLI::ignore_case))
      ->capture_default_str();
  app.add_option("--device", flags.device, "Where the tensors are. On GPUs, raw NCCL is timed too")
      ->transform(CLI::IsMember({"cpu", "cuda"}, CLI::ignore_case));
  CLI::Option* const mesh = app.add_option("--mesh", flags.mesh, "Arrange the ranks, as in dp=2,tp=4");
  app.add_option("--dim", flags.dim, "Run on all the groups along this mesh dim at once")->needs(mesh);
  add_fixed_flags(app);

  try {
    app.parse(argc, argv);
    flags.dtypes = read_dtypes(datatype);
    if (reduces) flags.reductions = read_reductions(reduce);
    if (flags.min_bytes > flags.max_bytes) {
      throw CLI::ValidationError(
          absl::StrCat("--minbytes (", flags.min_bytes, ") is above --maxbytes (", flags.max_bytes, ")."));
    }
    if (flags.min_bytes < flags.max_bytes && (flags.step_factor > 1 ? flags.min_bytes : flags.step_bytes) == 0) {
      throw CLI::ValidationError("the size would never grow. Give --minbytes or --stepbytes a value above 0.");
    }
  } catch (const CLI::CallForHelp&) {
    return EarlyExit{0, app.help()};
  } catch (const CLI::ParseError& error) {
    return EarlyExit{2, absl::StrCat(program, ": ", error.what(), "\nSee ", program, " --help.\n")};
  }
  flags.world_memory = memory == "world";
  return flags;
}

}  // namespace meshcomm::bench
