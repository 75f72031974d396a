// The stand-in for libnccl: communicators, groups of sends and receives, and two collectives.

#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <fstream>
#include <future>
#include <iterator>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <thread>
#include <utility>

#include "tests/cuda_host/devices.h"
#include "tests/cuda_host/hangs.h"
#include "tests/cuda_host/memory.h"
#include "tests/cuda_host/nccl_group.h"
#include "tests/cuda_host/nccl_proxy.h"
#include "tests/cuda_host/nccl_ring.h"
#include "tests/cuda_host/stream.h"
#include "tests/cuda_host/violation.h"

namespace conclave::kernels::cuda_host {
namespace {

constexpr std::string_view kIdPrefix = "conclave-nccl-";
// A transfer over the network takes an entry of the proxy's pool for each of its channels.
constexpr int kProxyPoolOperations = 2048;
constexpr int kChannelsPerRemotePeer = 2;
// A collective may use all of a communicator's channels, and this rank may be where each of them
// enters and leaves the machine.
constexpr int kMostChannels = 64;

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// Whether NCCL would choose the one interface that reaches the peers, if the test has named one.
bool UsesReachableInterface() {
  const std::string reachable = Variable("CONCLAVE_CUDA_HOST_INTERFACE");
  const char* const variable = std::getenv("NCCL_SOCKET_IFNAME");
  std::string chosen = variable == nullptr ? "" : variable;
  // The file counts only if the variable is unset, not if it is empty. Here it has one line.
  if (std::ifstream file(Variable("NCCL_CONF_FILE"));
      variable == nullptr && std::getline(file, chosen, '=')) {
    file >> chosen;
  }
  return reachable.empty() || chosen == reachable || chosen == "=" + reachable;
}

struct Group {
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Transfer> transfers;
  std::optional<Collective> collective;  // in their place
};

// Used by one thread at a time, as NCCL requires.
class Communicator {
 public:
  Communicator(const std::string& name, int rank, int size, const ncclConfig_t& config)
      : mesh_(std::make_shared<Mesh>(name, rank, size)),
        proxy_mesh_(std::make_unique<Mesh>(name + "-proxy", rank, size)),
        blocking_(config.blocking != 0),
        channels_(config.maxCTAs > 0 ? std::min(config.maxCTAs, kMostChannels) : kMostChannels) {}

  ncclResult_t Start() {
    std::string host = Variable("NCCL_HOSTID");
    if (const uint64_t together = Setting("CONCLAVE_CUDA_HOST_APART", 0); together != 0) {
      host += std::to_string(device_ / together);
    }
    connector_ = std::thread([this, host = std::move(host), reachable = UsesReachableInterface()] {
      connected_ = reachable ? Connect(host) : ncclSystemError;
    });
    if (!blocking_) return ncclInProgress;
    connector_.join();
    return Poll();
  }

  // What ncclCommGetAsyncError says. A group in progress is queued by the second call.
  ncclResult_t Poll() {
    CheckAlive();
    if (state_ != ncclInProgress) return state_;
    if (!pending_) return state_ = connected_;
    if (!std::exchange(polled_, true)) return state_;
    if (registration_.valid()) {
      if (registration_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
        return state_;
      }
      registration_.get();
    }
    SetAwaitingNccl(pending_->stream, false);
    Queue(*std::exchange(pending_, std::nullopt));
    return state_ = ncclSuccess;
  }

  void Check(const Collective& collective) const {
    CheckReady();
    collective.Check(mesh_->rank(), mesh_->size());
  }

  void Check(const Transfer& transfer) const {
    CheckReady();
    if (transfer.peer < 0 || transfer.peer >= mesh_->size()) {
      Violation("a peer is one of the {} ranks: found {}", mesh_->size(), transfer.peer);
    }
    if (transfer.count > 0) CheckAllocated("an NCCL buffer", transfer.buffer, transfer.bytes());
  }

  ncclResult_t Submit(Group group) {
    bool connects = false;
    for (const Transfer& transfer : group.transfers) {
      if (transfer.peer == mesh_->rank()) continue;
      connects |= used_.emplace(transfer.peer, transfer.sends).second;
    }
    if (group.collective) {
      // Each algorithm connects separately, and any new size may choose another.
      const Collective& call = *group.collective;
      const bool has_one_algorithm = Variable("NCCL_ALGO") == "Ring";
      connects =
          algorithms_
              .emplace(has_one_algorithm ? ""
                                         : fmt::format("{} {}", call.name(), call.part_bytes()))
              .second;
    }
    if (connects && IsCapturing(group.stream)) {
      Violation("peers connect on first use, which cannot be during a capture");
    }
    if (IsCapturing(group.stream) && Variable("NCCL_GRAPH_REGISTER") != "0") {
      registration_ = std::async(std::launch::async, [this] { proxy_->AskLocalPeers(); });
      if (blocking_) registration_.get();
    }
    // Callers must cope with both answers, so they get both.
    if (blocking_ || (!connects && !registration_.valid() && ++groups_ % 2 == 0)) {
      Queue(group);
      return ncclSuccess;
    }
    SetAwaitingNccl(group.stream, true);
    pending_ = std::move(group);
    polled_ = false;
    return state_ = ncclInProgress;
  }

  // In NCCL's order: it releases the kernels, and waits for its own calls, for the graphs, and for
  // the peers on this machine.
  void Abort() {
    CheckAlive();
    if (CurrentDevice() != device_) {
      Violation("an abort opens a context on its thread's device: expected {}, found {}", device_,
                CurrentDevice());
    }
    aborted_ = true;
    mesh_->Abort();
    proxy_mesh_->Abort();
    if (connector_.joinable()) connector_.join();
    if (registration_.valid()) registration_.get();
    if (pending_) SetAwaitingNccl(pending_->stream, false);
    while (graph_token_.use_count() > 1) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    proxy_.reset();
    proxy_mesh_ = nullptr;
    mesh_ = nullptr;
  }

  const char* error_text() const { return connected_ == ncclInProgress ? "" : error_text_.c_str(); }

 private:
  void CheckAlive() const {
    if (aborted_) Violation("a communicator cannot be used after it is aborted");
  }

  void CheckReady() const {
    CheckAlive();
    if (state_ != ncclSuccess) {
      Violation("a communicator must wait for ncclCommGetAsyncError to succeed: its state is {}",
                ncclGetErrorString(state_));
    }
  }

  ncclResult_t Connect(const std::string& host) {
    if (!mesh_->Connect() || !proxy_mesh_->Connect()) return ncclInternalError;
    const std::string of_host = fmt::format(" of host '{}'", host);
    const std::string card = fmt::format("device {}{}", device_, of_host);
    Mesh::Messages introductions;
    for (int peer = 0; peer < mesh_->size(); ++peer) introductions[peer] = card;
    const std::optional<Mesh::Messages> cards = mesh_->Swap(introductions);
    if (!cards) return ncclInternalError;
    std::map<std::string, int> owners;
    std::vector<int> local_peers;
    std::map<std::string, std::vector<int>> machines;
    for (const auto& [peer, peer_card] : *cards) {
      machines[peer_card.substr(peer_card.find(" of host"))].push_back(peer);
      if (!peer_card.ends_with(of_host)) {
        remote_peers_.insert(peer);
      } else if (peer != mesh_->rank()) {
        local_peers.push_back(peer);
      }
      const int owner = owners.emplace(peer_card, peer).first->second;
      if (owner == peer) continue;
      error_text_ = fmt::format("Duplicate GPU detected : rank {} and rank {} both on {}", owner,
                                peer, peer_card);
      return ncclInvalidUsage;
    }
    // As NCCL's rings do, it passes through all of one machine before it goes on to the next.
    for (const auto& [name, ranks] : machines)
      ring_.insert(ring_.end(), ranks.begin(), ranks.end());
    proxy_.emplace(*proxy_mesh_, std::move(local_peers));
    return ncclSuccess;
  }

  int64_t ProxyOperations(const Group& group) const {
    if (group.collective) return remote_peers_.empty() ? 0 : 2 * channels_;
    return kChannelsPerRemotePeer *
           std::ranges::count_if(group.transfers, [&](const Transfer& each) {
             return remote_peers_.contains(each.peer);
           });
  }

  void Queue(const Group& group) {
    const bool captured = IsCapturing(group.stream);
    if (captured) KeepWithGraph(group.stream, graph_token_);
    // NCCL selects the communicator's device itself.
    const int callers_device = CurrentDevice();
    cudaSetDevice(device_);
    const int64_t operations = ProxyOperations(group);
    Enqueue(group.stream, [this, mesh = mesh_, group, captured, operations] {
      const Links links{*mesh, remote_peers_};
      if (group.collective) {
        RunCollective(links, ring_, *group.collective, captured);
      } else {
        RunGroup(links, group.transfers, captured);
      }
      // After an abort nothing empties the pool, and a post to a full one ignores the
      // abort.
      if (mesh->aborted()) stranded_operations_ += operations;
      if (stranded_operations_ > kProxyPoolOperations) HangForEver();
    });
    cudaSetDevice(callers_device);
  }

  std::shared_ptr<Mesh> mesh_;
  std::unique_ptr<Mesh> proxy_mesh_;
  std::optional<Proxy> proxy_;
  std::set<int> remote_peers_;
  std::vector<int> ring_;
  std::atomic<int64_t> stranded_operations_ = 0;
  std::atomic<bool> aborted_ = false;
  const bool blocking_;
  const int channels_;
  const int device_ = CurrentDevice();
  // The last state that the caller was told.
  ncclResult_t state_ = ncclInProgress;

  std::thread connector_;
  std::string error_text_;
  std::atomic<ncclResult_t> connected_ = ncclInProgress;

  // Each direction to each peer connects separately.
  std::set<std::pair<int, bool>> used_;
  std::set<std::string> algorithms_;
  std::optional<Group> pending_;
  std::future<void> registration_;  // of the pending group's buffers
  bool polled_ = false;
  int groups_ = 0;
  const std::shared_ptr<int> graph_token_ = std::make_shared<int>();
};

// Communicators are kept after they end, so that a later use can be reported.
std::mutex communicators_mutex;
std::deque<Communicator>& communicators = *new std::deque<Communicator>;

Communicator& Of(ncclComm_t handle) { return *reinterpret_cast<Communicator*>(handle); }

thread_local int group_depth = 0;
thread_local Group open_group;

ncclResult_t Add(const Transfer& transfer, ncclComm_t communicator, cudaStream_t stream) {
  Of(communicator).Check(transfer);
  if (open_group.communicator != nullptr &&
      (open_group.communicator != communicator || open_group.stream != stream)) {
    Violation("the harness has no groups with several communicators or streams");
  }
  ncclGroupStart();
  open_group.communicator = communicator;
  open_group.stream = stream;
  open_group.transfers.push_back(transfer);
  return ncclGroupEnd();
}

ncclResult_t Add(const Collective& collective, ncclComm_t communicator, cudaStream_t stream) {
  if (group_depth > 0) Violation("the harness has no collectives in groups");
  Of(communicator).Check(collective);
  return Of(communicator).Submit({communicator, stream, {}, collective});
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = static_cast<int>(Setting("CONCLAVE_CUDA_HOST_NCCL_VERSION", NCCL_VERSION_CODE));
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr const char* kTexts[] = {"no error",
                                    "unhandled cuda error",
                                    "unhandled system error",
                                    "internal error",
                                    "invalid argument",
                                    "invalid usage",
                                    "remote process exited",
                                    "operation in progress"};
  return static_cast<size_t>(result) < std::size(kTexts) ? kTexts[result] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t communicator) {
  if (communicator != nullptr) return Of(communicator).error_text();
  const std::lock_guard lock(communicators_mutex);
  return communicators.empty() ? "" : communicators.back().error_text();
}

// Like a real id, it has zeros before its end, so it does not survive being treated as a C string.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  fmt::format_to(id->internal + 1, "{}{:08x}{:08x}", kIdPrefix, random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  CheckNoCapture("ncclCommInitRankConfig");
  id.internal[sizeof(id.internal) - 1] = '\0';
  const std::string name = id.internal + 1;
  if (!name.starts_with(kIdPrefix)) Violation("a unique id must come from ncclGetUniqueId");
  if (rank < 0 || rank >= ranks) Violation("a rank is one of the {} ranks: found {}", ranks, rank);
  const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
  if (config != nullptr && config->magic != defaults.magic) {
    Violation("a configuration must start as NCCL_CONFIG_INITIALIZER");
  }
  std::unique_lock lock(communicators_mutex);
  Communicator& created =
      communicators.emplace_back(name, rank, ranks, config == nullptr ? defaults : *config);
  lock.unlock();
  *communicator = reinterpret_cast<ncclComm_t>(&created);
  return created.Start();
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  *state = Of(communicator).Poll();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  if (communicator != nullptr) Of(communicator).Abort();
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) Violation("ncclGroupEnd must follow ncclGroupStart");
  if (--group_depth > 0 || open_group.communicator == nullptr) return ncclSuccess;
  Communicator& communicator = Of(open_group.communicator);
  return communicator.Submit(std::exchange(open_group, {}));
}

ncclResult_t ncclSend(const void* buffer, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return Add(Transfer{true, peer, const_cast<void*>(buffer), count, type}, communicator, stream);
}

ncclResult_t ncclRecv(void* buffer, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return Add(Transfer{false, peer, buffer, count, type}, communicator, stream);
}

ncclResult_t ncclAllGather(const void* send, void* receive, size_t count, ncclDataType_t type,
                           ncclComm_t communicator, cudaStream_t stream) {
  return Add(Collective{true, send, receive, count, type}, communicator, stream);
}

ncclResult_t ncclReduceScatter(const void* send, void* receive, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t communicator,
                               cudaStream_t stream) {
  if (operation != ncclSum) Violation("the harness reduces only by ncclSum");
  return Add(Collective{false, send, receive, count, type}, communicator, stream);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace conclave::kernels::cuda_host
