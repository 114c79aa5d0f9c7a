// `meshcomm checkpoint show|verify|merge`. None of them needs a job.
#include <unistd.h>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "meshcomm/checkpoint/catalogue_reader.h"
#include "meshcomm/tools/bytes_text.h"
#include "meshcomm/tools/checkpoint_merge.h"
#include "meshcomm/tools/flags.h"

namespace meshcomm::internal {
namespace {

std::string size_text(int64_t bytes) { return bytes_text(static_cast<double>(bytes)); }
std::string counted(int64_t count, const char* noun) { return absl::StrCat(count, " ", noun, count == 1 ? "" : "s"); }

// On standard error: one line that changes on a terminal, and elsewhere a line for each tenth.
class ProgressLine {
 public:
  explicit ProgressLine(const char* verb) : verb_(verb) {}
  ProgressLine(const ProgressLine&) = delete;
  ~ProgressLine() { clear(); }

  void show(int64_t done, int64_t total) {
    const int percent =
        done == total ? 100 : static_cast<int>(100.0 * static_cast<double>(done) / static_cast<double>(total));
    const int step = on_terminal_ ? percent : percent / 10;
    if (step == std::exchange(step_, step)) return;
    clear();
    std::cerr << absl::StrFormat("%s: %d%% of %s%s", verb_, percent, size_text(total), on_terminal_ ? "" : "\n");
  }
  void clear() const { std::cerr << (on_terminal_ ? "\r\033[K" : ""); }

 private:
  const char* verb_;
  const bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  int step_ = 0;
};

// A name from a file cannot break a line or steer the terminal.
std::string printable(const std::string& text) {
  const bool is_plain = !text.empty() && std::none_of(text.begin(), text.end(), absl::ascii_iscntrl);
  return is_plain ? text : absl::StrCat("\"", absl::Utf8SafeCHexEscape(text), "\"");
}

int64_t file_bytes(const Catalogue& catalogue) {
  int64_t bytes = 0;
  for (const StoredFile& file : catalogue.files) bytes += file.bytes;
  return bytes;
}

std::string summary(int64_t tensors, int64_t files, int64_t bytes) {
  return absl::StrCat(counted(tensors, "tensor"), " in ", counted(files, "file"), ", ", size_text(bytes));
}

std::string summary(const Catalogue& catalogue) {
  return summary(std::ssize(catalogue.tensors), std::ssize(catalogue.files), file_bytes(catalogue));
}

absl::Status show(const Catalogue& catalogue) {
  std::cout << (catalogue.manifest
                    ? absl::StrCat("Checkpoint number ", catalogue.manifest->counter, " of its directory")
                    : "Safetensors with no manifest")
            << ": " << summary(catalogue) << "\n";
  if (!catalogue.metadata.empty()) std::cout << "\nMetadata\n";
  for (const auto& [key, value] : catalogue.metadata)
    std::cout << "  " << printable(key) << ": " << in_quotes(value) << "\n";

  constexpr size_t kWidestColumn = 80;
  size_t width = 0;
  for (const auto& [name, stored] : catalogue.tensors) width = std::clamp(name.size(), width, kWidestColumn);
  if (!catalogue.tensors.empty()) std::cout << "\nTensors\n";
  for (const auto& [name, stored] : catalogue.tensors) {
    const std::string type = stored.type->dtype ? to_string(*stored.type->dtype) : stored.type->name;
    const std::string storage =
        stored.tied_to
            ? "tied to " + printable(*stored.tied_to)
            : absl::StrFormat("%10s in %s", size_text(Extent{{}, stored.shape()}.numel() * stored.type->bits / 8),
                              counted(std::ssize(stored.begins), "piece"));
    std::cout << absl::StrFormat("  %-*s  %-24s  %s\n", width, printable(name), type + to_string(stored.shape()),
                                 storage);
  }
  return check_files_present(catalogue);
}

absl::Status verify(const Catalogue& catalogue) {
  const int64_t total = file_bytes(catalogue);
  int64_t before = 0, failures = 0;
  CatalogueReader reader(catalogue, nullptr);
  ProgressLine progress("verifying");
  for (size_t file = 0; file < catalogue.files.size(); ++file) {
    int64_t done = std::exchange(before, before + catalogue.files[file].bytes);
    const absl::Status status = reader.verify(file, [&](int64_t bytes) { progress.show(done += bytes, total); });
    if (status.ok()) continue;
    progress.clear();
    std::cerr << status.message() << "\n";
    ++failures;
  }
  progress.clear();
  if (failures > 0) {
    return absl::DataLossError(
        absl::StrCat(failures, " of ", counted(std::ssize(catalogue.files), "file"), " failed."));
  }
  std::cout << "OK: " << summary(catalogue)
            << (catalogue.manifest ? ". Every byte matches its checksum.\n"
                                   : ". The headers are sound and the data can be read, but it has no checksums.\n");
  return absl::OkStatus();
}

absl::Status merge(const Catalogue& catalogue, const std::string& output, const MergeOptions& options) {
  ProgressLine progress("merging");
  MESHCOMM_ASSIGN_OR_RETURN(
      const Merged merged,
      merge_checkpoint(catalogue, output, options, [&](int64_t done, int64_t total) { progress.show(done, total); }));
  progress.clear();
  std::cout << "Wrote " << output << ": " << summary(merged.tensors, merged.files, merged.bytes) << "\n";
  return absl::OkStatus();
}

}  // namespace

int checkpoint_main(int argc, char** argv) {
  CLI::App app("Looks into a checkpoint, a safetensors file or a Hugging Face model directory.", "meshcomm checkpoint");
  app.require_subcommand(1);
  std::string path, output;
  MergeOptions options;
  CLI::App* const showing = app.add_subcommand("show", "List its metadata and tensors");
  CLI::App* const verifying = app.add_subcommand("verify", "Read every byte, and name each file that is damaged");
  CLI::App* const merging = app.add_subcommand("merge", "Write its tensors whole, as a Hugging Face model directory");
  for (CLI::App* command : {showing, verifying, merging})
    command->add_option("path", path, "The checkpoint")->required();
  merging->add_option("output", output, "A directory that is absent or empty")->required();
  merging->add_option("--prefix", options.prefix, "Write only the names that start with this, and without it");
  merging
      ->add_option("--max-shard-size", options.max_file_bytes,
                   "The most data in one file, such as 500MB; by default 5GB")
      ->transform(CLI::AsSizeValue(true))
      ->check(CLI::PositiveNumber);
  if (const std::optional<int> exit_code = parse_flags(app, argc, argv)) return *exit_code;

  const absl::StatusOr<Catalogue> catalogue = open_catalogue(path);
  const absl::Status status = !catalogue.ok()     ? catalogue.status()
                              : showing->parsed() ? show(*catalogue)
                              : merging->parsed() ? merge(*catalogue, output, options)
                                                  : verify(*catalogue);
  if (status.ok()) return 0;
  std::cerr << "meshcomm checkpoint: " << status.message() << "\n";
  return 1;
}

}  // namespace meshcomm::internal
