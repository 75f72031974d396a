// Counts for bench/gpu_counts/topics/layers.py, which gives the method. Each is a line.
//
//   layer_probe FOLDER RANKS ROWS...    the kernels in a layer of that model
//   layer_probe                         MLA prefill's arithmetic, over the expanded form's

#include <string>
#include <vector>

#include <fmt/format.h>

#include "cli/flags/serving_flags.h"
#include "kernels/cuda/trial/attention_jobs.h"
#include "tests/cuda_host/tally.h"
#include "tests/gpu/exchange_group.h"
#include "worker/exchange/row_exchange.h"
#include "worker/runner/layer_stack.h"

namespace conclave::worker {
namespace {

using kernels::cuda_host::GetTally;

std::vector<kernels::Library> AllLibraries() {
  std::vector<kernels::Library> all;
  for (const kernels::LibraryNames& each : kernels::kLibraries) all.push_back(each.library);
  return all;
}

// The graphs are recorded and never run, so no weight needs memory.
void PrintKernels(const checkpoint::Checkpoint& checkpoint, kernels::CudaDevice& device,
                  ExpertExchange& exchange, int ranks, const std::vector<int>& sizes) {
  const model::ModelDescription& model = checkpoint.model();
  CacheLayout layout = LayOutCache(model, Encoding::kBfloat16, /*block_tokens=*/16);
  layout.Resize(/*tokens=*/16, /*max_sequences=*/1, /*max_step_tokens=*/16);
  const CacheStorage cache = CacheStorage::Allocate(layout, 1, device).value();
  ExpertShard experts(checkpoint, device);
  const Placement elsewhere(model.layers.size(),
                            std::vector(model.layers.back().moe()->experts, 1));
  CONCLAVE_CHECK(experts.Hold(elsewhere, /*rank=*/0, [] { return false; }).ok());
  // Kernels are chosen as if the rank held its share.
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    if (model.layers[layer].moe() == nullptr) continue;
    const_cast<ExpertTables&>(experts.tables(layer)).held = {
        kernels::ExpertFormatOf(checkpoint.Format({model::kUp, layer, 0})),
        model.layers[layer].moe()->experts / ranks};
  }
  const LayerStack layers(model, ReplicatedWeights::ForDryRun(checkpoint), cache, &experts);
  Workspace space =
      Workspace::Allocate(layers, {std::ranges::max(sizes), ranks, kGpuActivationType},
                          {device, kernels::Device::Usage::kGrowing})
          .value();
  for (const int rows : sizes) {
    exchange.BeginStep(std::vector<StepHeader>(ranks, {.token_count = rows}));
    std::vector<uint64_t> ends;
    const auto graph = device.Capture([&] {
      return layers.Queue({Pass::kModel, rows, rows}, space, exchange, device,
                          [&] { ends.push_back(GetTally().graph_nodes); });
    });
    CONCLAVE_CHECK(graph.ok());
    // The last layers all have experts, and what recurs does so within 8.
    constexpr int kCounted = 16;
    fmt::print("{}\n", static_cast<double>(ends.back() - ends.end()[-1 - kCounted]) / kCounted);
  }
}

void PrintKernels(const std::string& folder, int ranks, const std::vector<int>& sizes) {
  const auto checkpoint = checkpoint::Checkpoint::OpenDummy(folder, {}).value();
  if (ranks == 1) {
    const auto device = kernels::MakeCudaDevice({.libraries = AllLibraries()}).value();
    return PrintKernels(*checkpoint, *device, *MakeLocalExchange(), ranks, sizes);
  }
  const model::ModelDescription& model = checkpoint->model();
  const model::MoeSpec& moe = *model.layers.back().moe();
  std::vector<int32_t> owners(moe.experts);
  for (int expert = 0; expert < moe.experts; ++expert)
    owners[expert] = expert * ranks / moe.experts;
  const uint64_t padded_mib = cli::CoordinatorFlags().max_padded_exchange_mib;
  OnEveryRank({.limits = {ranks, std::ranges::max(sizes), moe.experts_per_token, model.hidden_size},
               .placement = Placement(model.layers.size(), owners),
               .options = {.max_padded_bytes = padded_mib << 20,
                           .float8_layers = std::vector(model.layers.size(), true)},
               .machines = DivideRoundingUp(ranks, 8),
               .libraries = AllLibraries()},
              [&](Rank& rank, Communicator& own) {
                if (own.rank() > 0) return;
                PrintKernels(*checkpoint, rank.device(), *rank.exchange, ranks, sizes);
              });
}

void PrintMlaArithmetic(int earlier, int rows) {
  constexpr int kHeads = 3;
  const auto device = kernels::MakeCudaDevice({.libraries = AllLibraries()}).value();
  kernels::self_check::Probe probe(*device);
  const kernels::cuda::TrialJob job =
      kernels::cuda::MlaJob(probe, {probe, {{earlier, rows}}}, {kHeads, /*latent_size=*/512});
  const uint64_t before = GetTally().multiply_adds;
  job.queue();
  CONCLAVE_CHECK(probe.status().ok() && device->Synchronize().ok());
  const double expansion = (earlier + rows) * 512.0 * (128 + 128);
  const double attention = rows * (earlier + (rows + 1) / 2.0) * (192 + 128);
  fmt::print("{}\n", static_cast<double>(GetTally().multiply_adds - before) /
                         (kHeads * (expansion + attention)));
}

}  // namespace
}  // namespace conclave::worker

int main(int argc, char** argv) {
  if (argc == 1) {
    conclave::worker::PrintMlaArithmetic(/*earlier=*/0, /*rows=*/1024);
    conclave::worker::PrintMlaArithmetic(/*earlier=*/1024, /*rows=*/512);
    return 0;
  }
  std::vector<int> sizes;
  for (int index = 3; index < argc; ++index) sizes.push_back(std::stoi(argv[index]));
  conclave::worker::PrintKernels(argv[1], std::stoi(argv[2]), sizes);
}
