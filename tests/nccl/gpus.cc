#include "tests/nccl/gpus.h"

namespace meshcomm::test {

Job gpu_job(int size, const simulator::Options& options, const std::vector<std::string>& variables) {
  Job job{size};
  job.before_joining = [=](int) {
    if (!uses_real_gpus()) simulator::install(options);
    setenv("MESHCOMM_DEVICE", "cuda", 1);
    for (const std::string& variable : variables) {
      const size_t equals = variable.find('=');
      setenv(variable.substr(0, equals).c_str(), variable.substr(equals + 1).c_str(), 1);
    }
  };
  return job;
}

const internal::cuda::CudaApi& cuda() { return *VALUE(internal::cuda::load_cuda_api()); }

Stream new_stream(const World& world) {
  Stream stream = nullptr;
  CUDA_OK(set_device(world.device().index()));
  CUDA_OK(stream_create_with_priority(&stream, cudaStreamNonBlocking, 0));
  return stream;
}

absl::Status await_failure(const ProcessGroup& group) {
  eventually([&] { return !group.status().ok(); });
  return group.status();
}

// Global mode is the strictest: it also forbids other threads, such as the watchdog, their unsafe calls.
Graph::Graph(Stream stream, const std::function<void()>& calls) : stream_(stream) {
  CUDA_OK(stream_begin_capture(stream, cudaStreamCaptureModeGlobal));
  calls();
  CUDA_OK(stream_end_capture(stream, &graph_));
  CUDA_OK(graph_instantiate(&instance_, graph_, 0));
}

Graph::~Graph() {
  cuda().graph_exec_destroy(instance_);
  cuda().graph_destroy(graph_);
}

void Graph::launch() const { CUDA_OK(graph_launch(instance_, stream_)); }

}  // namespace meshcomm::test
