// Drives the real step loop on emulated GPUs, a thread for each rank, and watches its calls of the
// CUDA runtime. gpu_counts/topics/waits.py runs it, and gives the method. It prints a line of JSON.
//
//   step_waits FOLDER RANKS    the folder has the config of a model with an MTP block
//   step_waits                 the uploads of 256 long sequences, with no model

#include <cuda_runtime_api.h>

#include <algorithm>
#include <barrier>
#include <csignal>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include <fmt/format.h>

#include "base/status.h"
#include "cli/flags/serving_flags.h"
#include "kernels/cuda/cuda_device.h"
#include "worker/group_member.h"

namespace conclave::worker {
namespace {

// One rank's calls.
struct Calls {
  void OnWait(int64_t awaited) {
    if (awaited == queued && std::exchange(dry_at, queued) != queued) ++dry_waits;
  }

  int64_t queued = 0;                   // graphs and downloads, one of which ends every pass
  std::map<cudaEvent_t, int64_t> ends;  // how many of those came before each event
  int64_t dry_at = -1;
  int dry_waits = 0;
  int recordings = 0;
  size_t uploaded_bytes = 0;
};
thread_local Calls calls;

constexpr int kMostRows = 256;

control::Submit Request(int id, int prompt, int max_tokens, int vocabulary) {
  control::Submit submit;
  submit.mutable_id()->set_request(id);
  submit.set_call(id);
  while (submit.tokens_size() < prompt) submit.add_tokens((id + submit.tokens_size()) % vocabulary);
  submit.set_prompt_length(prompt);
  control::Decoding& decoding = *submit.mutable_decoding();
  decoding.set_max_tokens(max_tokens);
  decoding.set_seed(id);
  decoding.set_temperature(1);
  decoding.set_top_p(1);
  decoding.set_repetition_penalty(1.1F);
  decoding.set_frequency_penalty(0.5F);
  decoding.add_stop_tokens(id % vocabulary);
  return submit;
}

control::EngineSettings SettingsFor(const checkpoint::Checkpoint& checkpoint, int ranks) {
  control::EngineSettings settings;
  settings.set_checkpoint_fingerprint(checkpoint.fingerprint());
  settings.set_cache_type("bfloat16");
  settings.set_block_size(16);
  settings.set_kv_cache_tokens(8192);
  settings.set_max_num_seqs(kMostRows);
  settings.set_max_num_batched_tokens(kMostRows);
  settings.set_prefix_caching(true);
  settings.set_expert_parallel_size(ranks);
  settings.set_exchange_timeout_seconds(600);
  settings.set_max_padded_exchange_bytes(
      static_cast<uint64_t>(cli::CoordinatorFlags().max_padded_exchange_mib) << 20);
  settings.set_gpu_memory_utilization(0.9);
  control::Speculation& speculation = *settings.mutable_speculation();
  speculation.set_method(control::Speculation::METHOD_MTP);
  speculation.set_depth(2);
  speculation.add_tiers()->set_depth(2);
  return settings;
}

class Group {
 public:
  Group(std::string folder, int ranks) : folder_(std::move(folder)), ranks_(ranks) {
    for (int rank = 0; rank < ranks; ++rank) connect_.add_rendezvous();
  }

  absl::Status RunRank(int rank) {
    StepWatch watch;
    ASSIGN_OR_RETURN(auto checkpoint,
                     checkpoint::Checkpoint::OpenDummy(folder_, {.prediction_block = true}));
    const control::EngineSettings settings = SettingsFor(*checkpoint, ranks_);
    ASSIGN_OR_RETURN(auto backend,
                     MakeCudaBackend({rank, ranks_}, settings, *checkpoint, watch.device));
    ASSIGN_OR_RETURN(const auto engine,
                     Engine::Load(settings, std::move(checkpoint), std::move(backend), watch));
    const control::Epoch epoch = EpochOf(engine->model(), rank);
    RETURN_IF_ERROR(engine->HoldExperts(PlacementOf(epoch), rank, [] { return false; }));
    Inbox inbox;
    ASSIGN_OR_RETURN(const auto member,
                     GroupMember::Listen(epoch, "127.0.0.1", MakeGlooCommunicator, *engine, inbox));
    const control::Loaded loaded = member->Introduce();
    connect_.set_rendezvous(rank, loaded.rendezvous());
    if (rank == 0) connect_.set_exchange_rendezvous(loaded.exchange_rendezvous());
    all_.arrive_and_wait();
    RETURN_IF_ERROR(member->Connect(connect_));
    RETURN_IF_ERROR(Serve(*engine, *member, rank));
    // To leave is to break the peers' exchange.
    RETURN_IF_ERROR(engine->backend().device().Synchronize());
    all_.arrive_and_wait();
    return absl::OkStatus();
  }

 private:
  control::Epoch EpochOf(const model::ModelDescription& model, int rank) const {
    control::Epoch epoch;
    epoch.set_group_size(ranks_);
    epoch.set_group_rank(rank);
    for (const model::LayerSpec& layer : model.layers) {
      control::Epoch::LayerPlacement& placement = *epoch.add_layers();
      for (int expert = 0; layer.moe() != nullptr && expert < layer.moe()->experts; ++expert) {
        placement.add_owners(expert % ranks_);
      }
    }
    return epoch;
  }

  // Requests arrive before every step, most of them at rank 0, which is the one that is counted.
  static absl::Status Serve(Engine& engine, GroupMember& member, int rank) {
    constexpr int kSteps = 12;
    int most_rows = 0;
    int finished = 0;
    int accepted = 0;
    int drafted = 0;
    const auto read_report = [&] {
      const control::StepReport report = engine.TakeReport().value_or(control::StepReport());
      most_rows = std::max(most_rows, report.computed_tokens());
      for (const control::Progress& progress : report.progress()) {
        finished += progress.finish_reason() != v1::FINISH_REASON_UNSPECIFIED ? 1 : 0;
        accepted += progress.accepted();
        drafted += progress.drafted();
      }
    };
    calls = {};
    for (int step = 0, id = 0; step < kSteps; ++step) {
      for (const int end = id + (rank == 0 ? 20 : 1); id < end; ++id) {
        engine.scheduler().Add(
            Request(id, 1 + id % 5, 4 + id % 11, engine.model().vocabulary_size));
      }
      RETURN_IF_ERROR(member.Step(read_report));
      read_report();
    }
    if (rank > 0) return absl::OkStatus();
    fmt::print(R"({{"steps": {}, "dry_waits": {}, "recordings": {}, "most_rows": {}, )"
               R"("finished": {}, "accepted": {}, "rejected": {}}})"
               "\n",
               kSteps, calls.dry_waits, calls.recordings, most_rows, finished, accepted,
               drafted - accepted);
    return absl::OkStatus();
  }

  const std::string folder_;
  const int ranks_;
  std::barrier<> all_{ranks_};
  control::Connect connect_;
};

absl::Status CountUploads() {
  constexpr int kVocabulary = 2048;
  constexpr int kContext = 1200;
  constexpr int kBlockTokens = 16;
  constexpr int kTableBlocks = kContext / kBlockTokens + 2;
  const CacheLayout layout{.block_tokens = kBlockTokens,
                           .pools = {{.pages = kMostRows * kTableBlocks}}};
  ASSIGN_OR_RETURN(const auto device, kernels::MakeCudaDevice({}));
  ASSIGN_OR_RETURN(const CacheStorage cache,
                   CacheStorage::Allocate(layout, layout.pools.front().pages, *device));
  ASSIGN_OR_RETURN(SlotStorage storage, SlotStorage::Allocate(kMostRows, kVocabulary, *device));
  storage.slots.table_blocks = kTableBlocks;
  kernels::Arena memory(*device, kernels::Device::Usage::kGrowing);
  ASSIGN_OR_RETURN(const PlanSender::Buffers buffers, PlanSender::TakeBuffers(kMostRows, memory));
  PlanSender sender(*device, cache, storage, buffers);

  Scheduler scheduler(CacheManager(layout, /*prefix_caching=*/false),
                      {.max_sequences = kMostRows, .max_step_tokens = kMostRows * kContext});
  for (int id = 0; id < kMostRows; ++id) {
    scheduler.Add(Request(id, kContext - id % kBlockTokens, 2 * kBlockTokens, kVocabulary));
  }
  scheduler.Plan();
  const PassResult result{.sampled_tokens = std::vector<int32_t>(kMostRows, kVocabulary - 1)};
  calls = {};
  for (int step = 0; step < kBlockTokens; ++step) {
    const StepPlan* plan = scheduler.PlanAhead(/*depth=*/0);
    CONCLAVE_CHECK(plan != nullptr && plan->sequences.size() == kMostRows);
    sender.Send(*plan);
    scheduler.Commit(result);
  }
  fmt::print("{{\"uploaded_bytes\": {}}}\n", calls.uploaded_bytes / kBlockTokens);
  return device->Synchronize();
}

// A rank that fails would leave the others waiting.
void ExitUnlessOk(const absl::Status& status) {
  if (status.ok()) return;
  fmt::print(stderr, "{}\n", Message(status));
  std::_Exit(1);
}

}  // namespace
}  // namespace conclave::worker

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" {

using conclave::worker::calls;

decltype(cudaEventQuery) __real_cudaEventQuery;
decltype(cudaEventRecord) __real_cudaEventRecord;
decltype(cudaGraphLaunch) __real_cudaGraphLaunch;
decltype(cudaMemcpyAsync) __real_cudaMemcpyAsync;
decltype(cudaStreamBeginCapture) __real_cudaStreamBeginCapture;
decltype(cudaStreamQuery) __real_cudaStreamQuery;

cudaError_t __wrap_cudaEventQuery(cudaEvent_t event) {
  if (calls.ends.contains(event)) calls.OnWait(calls.ends[event]);
  return __real_cudaEventQuery(event);
}

cudaError_t __wrap_cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  calls.ends[event] = calls.queued;
  return __real_cudaEventRecord(event, stream);
}

cudaError_t __wrap_cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  ++calls.queued;
  return __real_cudaGraphLaunch(graph, stream);
}

cudaError_t __wrap_cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                                   cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToHost) ++calls.queued;
  if (kind == cudaMemcpyHostToDevice) calls.uploaded_bytes += bytes;
  return __real_cudaMemcpyAsync(to, from, bytes, kind, stream);
}

cudaError_t __wrap_cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  if (std::exchange(calls.dry_at, -1) == calls.queued) {
    --calls.dry_waits;
    ++calls.recordings;
  }
  return __real_cudaStreamBeginCapture(stream, mode);
}

cudaError_t __wrap_cudaStreamQuery(cudaStream_t stream) {
  calls.OnWait(calls.queued);
  return __real_cudaStreamQuery(stream);
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

int main(int argc, char** argv) {
  using conclave::worker::ExitUnlessOk;
  conclave::worker::TryLibraryIfAsked(argc, argv);
  if (argc < 3) {
    ExitUnlessOk(conclave::worker::CountUploads());
    return 0;
  }
  std::signal(SIGPIPE, SIG_IGN);
  const int ranks = std::stoi(argv[2]);
  conclave::worker::PrepareForCuda({.count = ranks});
  conclave::worker::Group group(argv[1], ranks);
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([&group, rank] { ExitUnlessOk(group.RunRank(rank)); });
  }
  return 0;
}
