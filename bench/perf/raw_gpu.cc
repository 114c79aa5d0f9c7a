#include "bench/perf/raw_gpu.h"

#include "meshcomm/backends/nccl/nccl_api.h"
#include "meshcomm/core/cuda/gpu.h"

namespace meshcomm::bench {
namespace {

namespace cuda = internal::cuda;
namespace nccl = internal::nccl;

// It goes through meshcomm's function tables, whose entries are the libraries' own functions.
class TableGpu final : public RawGpu {
 public:
  explicit TableGpu(cuda::Gpu& gpu) : gpu_(gpu), cuda_(gpu.api()) {}
  ~TableGpu() override {
    if (comm_ != nullptr) nccl_->comm_abort(comm_);
    if (event_ != nullptr) cuda_.event_destroy(event_);
    if (stream_ != nullptr) cuda_.stream_destroy(stream_);
  }

  absl::Status open() {
    const int index = gpu_.device().index();
    MESHCOMM_RETURN_IF_ERROR(gpu_.check(cuda_.set_device(index), "choose the device"));
    MESHCOMM_RETURN_IF_ERROR(gpu_.check(cuda_.get_device_properties(&properties_, index), "read the properties"));
    MESHCOMM_RETURN_IF_ERROR(gpu_.check(cuda_.event_create(&event_, cudaEventDisableTiming), "make an event"));
    return gpu_.check(cuda_.stream_create_with_priority(&stream_, cudaStreamNonBlocking, 0), "make a stream");
  }

  std::string model() const override { return properties_.name; }
  Stream stream() const override { return stream_; }
  absl::Status synchronize() override { return gpu_.check(cuda_.stream_synchronize(stream_), "wait for the stream"); }
  absl::Status record_event() override { return gpu_.check(cuda_.event_record(event_, stream_), "record an event"); }
  absl::Status copy(const Tensor& to, const Tensor& from) override {
    return gpu_.check(cuda_.memcpy_async(to.data(), from.data(), to.nbytes(), cudaMemcpyDeviceToDevice, stream_),
                      "copy");
  }

  absl::Status connect(const ProcessGroup& group) override {
    MESHCOMM_ASSIGN_OR_RETURN(nccl_, nccl::load_nccl_api());
    group_ = group;
    ncclUniqueId id{};
    if (group.rank() == GroupRank(0)) MESHCOMM_RETURN_IF_ERROR(settle(nccl_->get_unique_id(&id)));
    MESHCOMM_ASSIGN_OR_RETURN(const std::vector<std::string> ids, group.all_gather_bytes({id.internal, sizeof(id)}));
    ids[0].copy(id.internal, sizeof(id));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    const ncclResult_t result = nccl_->comm_init_rank_config(&comm_, group.size(), id, group.rank().value(), &config);
    return settle(result == ncclSuccess ? ncclInProgress : result);
  }

  absl::Status broadcast(const Tensor& in, const Tensor& out, GroupRank root) override {
    return settle(nccl_->broadcast(in.data(), out.data(), out.nbytes(), ncclUint8, root.value(), comm_, stream_));
  }
  absl::Status all_gather(const Tensor& in, const Tensor& out) override {
    return settle(nccl_->all_gather(in.data(), out.data(), in.nbytes(), ncclUint8, comm_, stream_));
  }
  absl::Status sum_floats(const Tensor& tensor) override {
    return settle(nccl_->all_reduce(tensor.data(), tensor.data(), tensor.numel(), ncclFloat, ncclSum, comm_, stream_));
  }

 private:
  // It spins, so that the peer is as fast as it can be.
  absl::Status settle(ncclResult_t result) {
    while (result == ncclInProgress) {
      MESHCOMM_RETURN_IF_ERROR(group_.status());
      result = nccl::async_state(*nccl_, comm_);
    }
    return result == ncclSuccess ? absl::OkStatus() : nccl::nccl_error(*nccl_, result, "run the benchmark's own call");
  }

  cuda::Gpu& gpu_;
  const cuda::CudaApi& cuda_;
  const nccl::NcclApi* nccl_ = nullptr;
  cudaDeviceProp properties_{};
  cudaStream_t stream_ = nullptr;
  cudaEvent_t event_ = nullptr;
  ncclComm_t comm_ = nullptr;
  ProcessGroup group_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RawGpu>> RawGpu::create(Device device) {
  MESHCOMM_ASSIGN_OR_RETURN(cuda::Gpu* const gpu, cuda::Gpu::get(device));
  auto raw = std::make_unique<TableGpu>(*gpu);
  MESHCOMM_RETURN_IF_ERROR(raw->open());
  return {std::move(raw)};
}

}  // namespace meshcomm::bench
