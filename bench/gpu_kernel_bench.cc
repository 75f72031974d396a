// The CUDA kernels on the shapes of Qwen3-30B-A3B and of DeepSeek's attention and experts, by
// the card's clock, as the cases cuda/*.
//
// `--tiny` runs the same cases at sizes that the host harness can take. Its times mean nothing.
#include <string>
#include <string_view>
#include <vector>

#include <benchmark/benchmark.h>

#include "base/arithmetic.h"
#include "base/status.h"
#include "bench/gpu_cases.h"
#include "bench/rank/rank_bench.h"
#include "kernels/cuda/trial/trial.h"

namespace conclave::kernels {
namespace {

constexpr RankOfGroup kRanksOfGroups[] = {
    {"v3_of_16", {7168, 256, 2048}, 8, 16, kFp8Weights},
    {"v4_flash_of_8", {4096, 256, 2048}, 6, 8, kMxfp4Weights}};

constexpr Sizes kRealSizes{.model = kQwen3,
                           .streams = 64,
                           .context = 1200,
                           .long_context = 32768,
                           .prefill_rows = 4096,
                           .cold_bytes = size_t{1} << 30,
                           .large_bytes = 32e6,
                           .layers = 8,
                           .turns = 16,
                           .iterations = 10,
                           .float8_model = kQwen3,
                           .latent_streams = 128,
                           .latent_context = 4096,
                           .latent_prefill_heads = 128,
                           .group_divisor = 1};
constexpr Sizes kTinySizes{.model = {64, 16, 32, 8, 1, 64, 500},
                           .streams = 3,
                           .context = 40,
                           .long_context = 300,
                           .prefill_rows = 70,
                           .cold_bytes = 32 << 10,
                           .large_bytes = 32e3,
                           .layers = 1,
                           .turns = 1,
                           .iterations = 1,
                           .float8_model = {128, 8, 128, 4, 1, 128, 500},
                           .latent_streams = 2,
                           .latent_context = 40,
                           .latent_prefill_heads = 1,
                           .group_divisor = 16};

class GpuSuite {
 public:
  explicit GpuSuite(const Sizes& sizes) : sizes_(sizes) {}

  bool failed() const { return failed_; }

  absl::Status Register() {
    ASSIGN_OR_RETURN(device_, MakeCudaDevice({.libraries = {Library::kDense}}));
    ASSIGN_OR_RETURN(copy_bandwidth_, GpuWorkbench(*device_).CopyBandwidth(sizes_.cold_bytes));
    for (const int rows : {1, sizes_.streams, sizes_.prefill_rows}) AddLayer(rows);
    for (const int rows : {1, sizes_.streams}) AddHead(rows);
    for (const RankOfGroup& rank : kRanksOfGroups) AddRankOfGroup(rank);
    AddAttend(1, sizes_.context, 1);
    AddAttend(1, sizes_.long_context, 1);
    AddAttend(sizes_.streams, sizes_.context, 1);
    AddAttend(1, sizes_.prefill_rows, sizes_.prefill_rows);
    AddAttend(sizes_.streams, sizes_.context, 1, Encoding::kFloat8);
    AddMlaDecode(16, Encoding::kBfloat16, /*by_library=*/false);
    AddMlaDecode(128, Encoding::kBfloat16, /*by_library=*/false);
    AddMlaDecode(128, Encoding::kFloat8, /*by_library=*/false);
    Add("Score", 1, [this](auto& bench) { return Score(bench, sizes_.model); });

    if (!FindTrialGround(0).value().is_hopper) return absl::OkStatus();
    CudaOptions options;
    for (const LibraryNames& each : kLibraries) {
      if (const absl::Status status = TryLibrary(0, each.library); status.ok()) {
        options.libraries.push_back(each.library);
      } else {
        Add(fmt::format("Admission/{}", each.key), 0, [=](auto& /*bench*/) { return status; });
      }
    }
    ASSIGN_OR_RETURN(library_device_, MakeCudaDevice(options));
    for (const Encoding cache : {Encoding::kBfloat16, Encoding::kFloat8}) {
      AddAttend(1, sizes_.context, 1, cache, /*by_library=*/true);
      AddAttend(1, sizes_.long_context, 1, cache, /*by_library=*/true);
      AddAttend(sizes_.streams, sizes_.context, 1, cache, /*by_library=*/true);
      AddMlaDecode(128, cache, /*by_library=*/true);
    }
    AddPrefill(/*by_library=*/false);
    AddPrefill(/*by_library=*/true);
    // The first is twice the least that the libraries take for experts.
    for (const int rows : {sizes_.prefill_rows / 2, sizes_.prefill_rows}) {
      AddFloat8(rows, /*by_library=*/false);
      AddFloat8(rows, /*by_library=*/true);
    }
    return absl::OkStatus();
  }

 private:
  using MakeCase = std::function<absl::StatusOr<Case>(GpuWorkbench&)>;

  struct Options {
    bool decodes = false;  // whatever its number of rows
    bool by_library = false;
  };

  void AddFloat8(int rows, bool by_library) {
    Sizes sizes = sizes_;
    sizes.model = sizes_.float8_model;
    const Model& model = sizes.model;
    const int queries = model.heads * model.head_size;
    const int keys = model.kv_heads * model.head_size;
    const auto add = [&](const char* name, const MakeCase& make) {
      Add(fmt::format("Float8/{}/{}", name, by_library ? "library" : "portable"), rows, make,
          {.by_library = by_library});
    };
    add("qkv", [=](auto& bench) {
      return Project(bench, sizes, kFp8Weights, rows, model.hidden, {queries, keys, keys});
    });
    add("output", [=](auto& bench) {
      return Project(bench, sizes, kFp8Weights, rows, queries, {model.hidden});
    });
    add("w13", [=](auto& bench) { return ProjectExperts(bench, sizes, kFp8Weights, rows, true); });
    add("w2", [=](auto& bench) { return ProjectExperts(bench, sizes, kFp8Weights, rows, false); });
  }

  void AddPrefill(bool by_library) {
    const int rows = sizes_.prefill_rows;
    const std::string maker = by_library ? "library" : "portable";
    Add("Prefill/gqa/" + maker, rows,
        [=, this](auto& bench) {
          return Attend(bench, sizes_, Encoding::kBfloat16, 1, rows, rows);
        },
        {.by_library = by_library});
    Add("Prefill/mla/" + maker, rows,
        [=, this](auto& bench) { return PrefillMla(bench, sizes_, rows); },
        {.by_library = by_library});
    // These have more rows an expert than any library asks for.
    for (const auto& [name, storage] : {std::pair{"bfloat16", kBfloat16Weights},
                                        {"mxfp4", kMxfp4Weights},
                                        {"int4", kInt4Weights}}) {
      const RankOfGroup alone{"", sizes_.float8_model, kExpertsPerRow, 1, storage};
      Add(fmt::format("Prefill/w13/{}/{}", name, maker), 2 * rows,
          [=](auto& bench) { return ProjectExperts(bench, alone, /*layers=*/1, 2 * rows, true); },
          {.by_library = by_library});
    }
  }

  void AddLayer(int rows) {
    const Model& model = sizes_.model;
    const int queries = model.heads * model.head_size;
    const int keys = model.kv_heads * model.head_size;
    AddProject("qkv", rows, model.hidden, {queries, keys, keys});
    AddProject("output", rows, queries, {model.hidden});
    AddExperts("", kBfloat16Weights, rows);
    AddExperts("/fp8", kFp8Weights, rows);
    AddExperts("/int4", kInt4Weights, rows);
    AddExperts("/mxfp4", kMxfp4Weights, rows);
    Add("RouteGroupAndCombine", rows,
        [=](auto& bench) { return RouteGroupAndCombine(bench, model, rows); });
    Add("RmsNorm", rows, [=](auto& bench) { return RmsNorm(bench, model, rows); });
  }

  void AddExperts(const std::string& suffix, Storage storage, int rows) {
    for (const bool gated : {true, false}) {
      Add((gated ? "ProjectGatedGroups" : "ProjectGroups") + suffix, rows,
          [=, this](auto& bench) { return ProjectExperts(bench, sizes_, storage, rows, gated); });
    }
  }

  void AddRankOfGroup(RankOfGroup rank) {
    const int divisor = sizes_.group_divisor;
    const Model& model = rank.model;
    rank.model = {model.hidden / divisor, model.experts / divisor, model.expert_width / divisor};
    for (const int rows : {1, 8, 32, 128}) {
      if (rows > sizes_.streams * 2) continue;
      for (const bool gated : {true, false}) {
        Add(fmt::format("Rank/{}/{}", rank.name, gated ? "w13" : "w2"), rows,
            [=, this](auto& bench) {
              return ProjectExperts(bench, rank, sizes_.layers, rows, gated);
            });
      }
    }
  }

  void AddHead(int rows) {
    AddProject("head", rows, sizes_.model.hidden, {sizes_.model.vocabulary});
    const auto add = [&](const std::string& name, SamplingRow row) {
      Add("Sample/" + name, rows,
          [=, this](auto& bench) { return Sample(bench, sizes_.model, rows, row); });
    };
    add("greedy", {});
    add("unfiltered", {.temperature = 1});
    add("top_k", {.temperature = 1, .top_k = 50});
    add("top_p", {.temperature = 1, .top_p = 0.9F});
  }

  void AddProject(const std::string& name, int rows, int inputs, const std::vector<int>& outputs) {
    Add("Project/" + name, rows, [=, this](auto& bench) {
      return Project(bench, sizes_, kBfloat16Weights, rows, inputs, outputs);
    });
  }

  static std::string Variant(Encoding cache, bool by_library) {
    return fmt::format("{}{}", IsQuantized(cache) ? "/fp8" : "", by_library ? "/library" : "");
  }

  void AddAttend(int streams, int length, int rows, Encoding cache = Encoding::kBfloat16,
                 bool by_library = false) {
    Add(fmt::format("Attend{}/context:{}", Variant(cache, by_library), length), streams * rows,
        [=, this](auto& bench) { return Attend(bench, sizes_, cache, streams, length, rows); },
        {.by_library = by_library});
  }

  void AddMlaDecode(int heads, Encoding cache, bool by_library) {
    Add(fmt::format("AttendToLatents{}/heads:{}", Variant(cache, by_library), heads),
        sizes_.latent_streams,
        [=, this](auto& bench) { return AttendToLatents(bench, sizes_, heads, cache); },
        {.decodes = true, .by_library = by_library});
  }

  void Add(const std::string& name, int rows, const MakeCase& make) { Add(name, rows, make, {}); }

  void Add(const std::string& name, int rows, const MakeCase& make, Options options) {
    const auto run = [=, this](benchmark::State& state) {
      const absl::Status status = Run(state, options.by_library ? *library_device_ : *device_, make,
                                      options.decodes || rows <= sizes_.streams);
      if (status.ok()) return;
      failed_ = true;
      state.SkipWithError(std::string(Message(status)).c_str());
    };
    benchmark::RegisterBenchmark(fmt::format("cuda/{}/rows:{}", name, rows).c_str(), run)
        ->Iterations(sizes_.iterations)
        ->UseManualTime()
        ->Unit(benchmark::kMicrosecond);
  }

  absl::Status Run(benchmark::State& state, CudaDevice& device, const MakeCase& make,
                   bool decodes) const {
    GpuWorkbench bench(device);
    ASSIGN_OR_RETURN(const Case made, make(bench));
    ASSIGN_OR_RETURN(const double seconds,
                     bench.Time(state, RoundUp(sizes_.turns, made.turns),
                                [&](int turn) { made.queue(turn % made.turns); }));
    state.SetLabel(std::string(device.description()));
    if (made.read_bytes == 0) return absl::OkStatus();
    state.counters["read_bytes"] = made.read_bytes;
    state.counters["bytes"] = made.read_bytes / seconds;
    state.counters["FLOP"] = 2 * made.multiply_adds / seconds;
    if (made.distinct_experts > 0) state.counters["distinct_experts"] = made.distinct_experts;
    if (decodes && made.read_bytes > sizes_.large_bytes) {
      state.counters["copy_bytes"] = copy_bandwidth_;
      state.counters["copy_share"] = made.read_bytes / seconds / copy_bandwidth_;
    }
    return absl::OkStatus();
  }

  Sizes sizes_;
  std::unique_ptr<CudaDevice> device_;
  std::unique_ptr<CudaDevice> library_device_;  // with all that passed their trials
  double copy_bandwidth_ = 0;
  bool failed_ = false;
};

}  // namespace
}  // namespace conclave::kernels

int main(int argc, char** argv) {
  conclave::worker::BenchRankIfAsked(argc, argv);
  benchmark::Initialize(&argc, argv);
  const bool tiny = argc == 2 && std::string_view(argv[1]) == "--tiny";
  if (!tiny && benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  conclave::kernels::GpuSuite suite(tiny ? conclave::kernels::kTinySizes
                                         : conclave::kernels::kRealSizes);
  if (const absl::Status status = suite.Register(); !status.ok()) {
    fmt::print(stderr, "Leaving out the CUDA kernels: {}\n", conclave::Message(status));
  }
  const size_t cases = benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return cases == 0 || suite.failed() ? 1 : 0;
}
