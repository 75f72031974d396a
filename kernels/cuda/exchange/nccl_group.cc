#include "kernels/cuda/exchange/nccl_group.h"

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <atomic>
#include <cstring>
#include <future>
#include <thread>
#include <utility>

#include "base/mutex.h"
#include "base/printable.h"
#include "base/status.h"
#include "kernels/cuda/runtime/dynamic_library.h"

namespace conclave::kernels::cuda {
namespace {

// Before 2.26 a kernel looks for an abort only once in a million spins, and a step has a hundred
// kernels. A healthy card would take so long to drain that it seemed to hang.
constexpr int kOldestVersion = NCCL_VERSION(2, 26, 0);

struct Api {
  decltype(ncclGetVersion)* get_version;
  decltype(ncclGetUniqueId)* get_unique_id;
  decltype(ncclCommInitRankConfig)* init_rank;
  decltype(ncclCommGetAsyncError)* get_async_error;
  decltype(ncclCommAbort)* abort;
  decltype(ncclGroupStart)* group_start;
  decltype(ncclGroupEnd)* group_end;
  decltype(ncclSend)* send;
  decltype(ncclRecv)* receive;
  decltype(ncclAllGather)* all_gather;
  decltype(ncclReduceScatter)* reduce_scatter;
  decltype(ncclGetErrorString)* error_string;
  decltype(ncclGetLastError)* last_error;
};

absl::StatusOr<Api> OpenApi() {
  ASSIGN_OR_RETURN(const DynamicLibrary library, DynamicLibrary::Open("libnccl.so.2"));
  Api api{};
  RETURN_IF_ERROR(library.Find("ncclGetVersion", api.get_version));
  int version = 0;
  if (api.get_version(&version) != ncclSuccess || version < kOldestVersion) {
    return FailedPrecondition("libnccl.so.2 has version code {}", version);
  }
  RETURN_IF_ERROR(library.Find("ncclGetUniqueId", api.get_unique_id));
  RETURN_IF_ERROR(library.Find("ncclCommInitRankConfig", api.init_rank));
  RETURN_IF_ERROR(library.Find("ncclCommGetAsyncError", api.get_async_error));
  RETURN_IF_ERROR(library.Find("ncclCommAbort", api.abort));
  RETURN_IF_ERROR(library.Find("ncclGroupStart", api.group_start));
  RETURN_IF_ERROR(library.Find("ncclGroupEnd", api.group_end));
  RETURN_IF_ERROR(library.Find("ncclSend", api.send));
  RETURN_IF_ERROR(library.Find("ncclRecv", api.receive));
  RETURN_IF_ERROR(library.Find("ncclAllGather", api.all_gather));
  RETURN_IF_ERROR(library.Find("ncclReduceScatter", api.reduce_scatter));
  RETURN_IF_ERROR(library.Find("ncclGetErrorString", api.error_string));
  RETURN_IF_ERROR(library.Find("ncclGetLastError", api.last_error));
  return api;
}

const absl::StatusOr<Api>& Nccl() {
  static const absl::StatusOr<Api> api = OpenApi();
  return api;
}

absl::Status Check(ncclResult_t result, std::string_view doing) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  return Unavailable("NCCL failed while {}: {}. {}", doing, Nccl()->error_string(result),
                     Printable(Nccl()->last_error(nullptr)));
}

absl::Status StartAllToAll(std::span<const DeviceTransfer> transfers, ncclComm* communicator,
                           CUstream_st* stream) {
  const Api& nccl = *Nccl();
  RETURN_IF_ERROR(Check(nccl.group_start(), "exchanging"));
  // The group must be ended even if one of its calls fails.
  absl::Status status;
  for (int rank = 0; rank < std::ssize(transfers); ++rank) {
    const auto [send, receive] = transfers[rank];
    if (!send.empty()) {
      status.Update(Check(
          nccl.send(send.data(), send.size(), ncclUint8, rank, communicator, stream), "sending"));
    }
    if (!receive.empty()) {
      status.Update(
          Check(nccl.receive(receive.data(), receive.size(), ncclUint8, rank, communicator, stream),
                "receiving"));
    }
  }
  status.Update(Check(nccl.group_end(), "exchanging"));
  return status;
}

}  // namespace

absl::Status LoadNccl() {
  if (Nccl().ok()) return absl::OkStatus();
  return FailedPrecondition(
      "a group of several GPU ranks needs NCCL 2.26 or later; install it, or add its folder to "
      "LD_LIBRARY_PATH ({})",
      Message(Nccl().status()));
}

absl::StatusOr<std::string> NewNcclId() {
  RETURN_IF_ERROR(LoadNccl());
  ncclUniqueId id;
  const absl::Status status = Check(Nccl()->get_unique_id(&id), "listening for the other ranks");
  // No peer is involved yet, so a new epoch would not help.
  if (!status.ok()) return FailedPrecondition("{}", Message(status));
  return std::string(id.internal, sizeof(id.internal));
}

// What the group shares with the thread that aborts it.
struct NcclGroup::Handle {
  std::atomic<bool> aborted = false;
  std::promise<void> abort_returns;
  const std::future<void> abort_returned = abort_returns.get_future();
  // NCCL lets one thread at a time use a communicator. No call made under this waits for a peer.
  Mutex mutex;
  ncclComm* communicator ABSL_GUARDED_BY(mutex) = nullptr;
};

NcclGroup::NcclGroup(Watchdog watchdog)
    : watchdog_(std::move(watchdog)), handle_(std::make_shared<Handle>()) {
  int device = 0;
  cudaGetDevice(&device);
  std::thread([handle = handle_, device] {
    // An abort opens a context on its thread's device, which would be GPU 0. This comes early,
    // since by then a blocked launch may be holding the driver's lock.
    cudaSetDevice(device);
    handle->aborted.wait(false);
    Lock lock(handle->mutex);
    ncclComm* const communicator = handle->communicator;
    lock.unlock();
    if (communicator != nullptr) Nccl()->abort(communicator);
    handle->abort_returns.set_value();
  }).detach();
}

absl::Status NcclGroup::Join(const std::string& id, int rank, int size) {
  RETURN_IF_ERROR(LoadNccl());
  ncclUniqueId unique_id;
  if (id.size() != sizeof(unique_id)) return Internal("an NCCL id has {} bytes", id.size());
  std::memcpy(&unique_id, id.data(), id.size());

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  config.maxCTAs = kNcclChannels;
  rank_ = rank;
  size_ = size;
  RETURN_IF_ERROR(Use([&](ncclComm*& communicator) {
    return Check(Nccl()->init_rank(&communicator, size, unique_id, rank, &config), "connecting");
  }));
  return WaitUntilQueued();
}

absl::Status NcclGroup::AllToAll(std::span<const DeviceTransfer> transfers, CUstream_st* stream) {
  return Queue(
      [&](ncclComm* communicator) { return StartAllToAll(transfers, communicator, stream); });
}

absl::Status NcclGroup::AllGather(std::span<std::byte> all, CUstream_st* stream) {
  const size_t part = all.size() / size_;
  return Queue([&](ncclComm* communicator) {
    return Check(
        Nccl()->all_gather(&all[rank_ * part], all.data(), part, ncclUint8, communicator, stream),
        "gathering");
  });
}

absl::Status NcclGroup::ReduceScatter(std::span<std::byte> all, Terms terms, CUstream_st* stream) {
  const size_t part = all.size() / size_;
  const size_t count = terms == Terms::kBytes ? part : part / sizeof(uint16_t);
  const ncclDataType_t type = terms == Terms::kBytes ? ncclUint8 : ncclBfloat16;
  return Queue([&](ncclComm* communicator) {
    return Check(Nccl()->reduce_scatter(all.data(), &all[rank_ * part], count, type, ncclSum,
                                        communicator, stream),
                 "summing");
  });
}

absl::Status NcclGroup::Queue(absl::FunctionRef<absl::Status(ncclComm*&)> calls) {
  RETURN_IF_ERROR(watchdog_());
  RETURN_IF_ERROR(Health());
  RETURN_IF_ERROR(Use(calls));
  call_unfinished_ = true;
  RETURN_IF_ERROR(WaitUntilQueued());
  call_unfinished_ = false;
  return absl::OkStatus();
}

absl::Status NcclGroup::Health() const { return IsInProgress("exchanging").status(); }

void NcclGroup::Abort() {
  handle_->aborted = true;
  handle_->aborted.notify_one();
}

bool NcclGroup::AwaitAborted(std::chrono::milliseconds patience) const {
  return handle_->abort_returned.wait_for(patience) == std::future_status::ready;
}

absl::Status NcclGroup::Use(absl::FunctionRef<absl::Status(ncclComm*&)> calls) const {
  const Lock lock(handle_->mutex);
  return handle_->aborted ? Cancelled("the epoch ended") : calls(handle_->communicator);
}

absl::StatusOr<bool> NcclGroup::IsInProgress(std::string_view doing) const {
  ncclResult_t state = ncclSuccess;
  RETURN_IF_ERROR(Use([&](ncclComm* communicator) {
    if (communicator == nullptr) return absl::OkStatus();
    RETURN_IF_ERROR(Check(Nccl()->get_async_error(communicator, &state), "reporting its state"));
    return Check(state, doing);
  }));
  return state == ncclInProgress;
}

// Until a non-blocking call has completed, its kernels are not on the stream, and whatever is
// queued next would overtake them.
absl::Status NcclGroup::WaitUntilQueued() const {
  while (true) {
    ASSIGN_OR_RETURN(const bool in_progress, IsInProgress("reaching the other ranks"));
    if (!in_progress) return absl::OkStatus();
    RETURN_IF_ERROR(watchdog_());
    std::this_thread::yield();
  }
}

}  // namespace conclave::kernels::cuda
