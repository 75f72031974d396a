// The CUDA kernels on the shapes of Qwen3-30B-A3B and of DeepSeek's attention and experts, by
// the card's clock, as the cases cuda/*. Weights and caches are taken in turn from far more memory
// than the L2 cache holds, as in a real step.
//
// `--tiny` runs the same cases at sizes that the host harness can take. Its times mean nothing.
#include <algorithm>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include <benchmark/benchmark.h>

#include "base/arithmetic.h"
#include "base/cache_rows.h"
#include "base/status.h"
#include "bench/gpu_workbench.h"
#include "bench/model_shapes.h"
#include "kernels/block_float8.h"
#include "kernels/cuda/trial/trial.h"
#include "kernels/latent_operations.h"
#include "kernels/sampling_operations.h"

namespace conclave::kernels {
namespace {

// A rank that holds the first of a model's experts, and is sent the rows of its whole group.
struct RankOfGroup {
  const char* name;
  Model model;  // only the experts' sizes
  int per_row;
  int ranks;
  Storage storage;
};

constexpr RankOfGroup kRanksOfGroups[] = {
    {"v3_of_16", {7168, 256, 2048}, 8, 16, kFp8Weights},
    {"v4_flash_of_8", {4096, 256, 2048}, 6, 8, kMxfp4Weights}};

struct Sizes {
  Model model;
  int streams;
  int context;
  int long_context;
  int prefill_rows;
  size_t cold_bytes;
  // A decode kernel that reads more is reported as a share of the copy bandwidth.
  double large_bytes;
  int layers;  // of experts, which take turns
  int turns;   // at least so many calls make up a graph
  int iterations;
  Model float8_model;  // in whole blocks of 128
  int latent_streams;
  int latent_context;
  int latent_prefill_heads;
  int group_divisor;  // of the sizes in kRanksOfGroups
};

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

// One call of an operation, on operands that are ready.
struct Case {
  std::function<void(int turn)> queue;
  int turns = 1;          // so many take it through all its operands
  double read_bytes = 0;  // of weights or of the cache
  double multiply_adds = 0;
  double distinct_experts = 0;
};

int ColdCopies(const Sizes& sizes, size_t bytes) {
  return static_cast<int>(DivideRoundingUp(sizes.cold_bytes, bytes));
}

// One input goes through a matrix for each of `outputs`.
Case Project(GpuWorkbench& bench, const Sizes& sizes, Storage storage, int rows, int inputs,
             const std::vector<int>& outputs) {
  const size_t weights = std::accumulate(outputs.begin(), outputs.end(), size_t{0}) * inputs;
  const size_t bytes = weights * BytesPerValue(storage.encoding);
  std::vector<std::vector<Projection>> copies(ColdCopies(sizes, bytes));
  for (const int width : outputs) {
    const Rows out = bench.UniformRows(rows, width, Encoding::kBfloat16);
    for (std::vector<Projection>& copy : copies) {
      copy.push_back({.weight = bench.UniformMatrix(storage.Of(width, inputs)), .out = out});
    }
  }
  const Rows in = bench.UniformRows(rows, inputs, Encoding::kBfloat16);
  return {.queue = [=, &bench](int turn) { bench->Project(in, copies[turn]); },
          .turns = static_cast<int>(copies.size()),
          .read_bytes = 1.0 * bytes,
          .multiply_adds = 1.0 * rows * weights};
}

struct Assignments {
  Routing routing;
  ExpertGroups groups;
};

// Each row chooses its experts at random.
Assignments Assign(GpuWorkbench& bench, const Model& model, int rows,
                   int per_row = kExpertsPerRow) {
  const int count = rows * per_row;
  const Assignments made{{bench.Allocate<int32_t>(count), bench.Allocate<float>(count), per_row},
                         {model.experts, bench.Allocate<int32_t>(model.experts + 1),
                          bench.Allocate<int32_t>(count), bench.Allocate<int32_t>(count)}};
  bench->Route(bench.RandomRows(rows, model.experts), {.renormalizes = true}, nullptr,
               made.routing);
  bench->GroupByExpert(made.routing.experts, rows, per_row, made.groups);
  return made;
}

// Leaves slots only to the first `held` experts, and returns the offsets.
absl::StatusOr<std::vector<int32_t>> KeepExperts(GpuWorkbench& bench, int held,
                                                 ExpertGroups& groups) {
  std::vector<int32_t> offsets(groups.experts + 1);
  bench->Download(reinterpret_cast<const std::byte*>(groups.offsets),
                  std::as_writable_bytes(std::span(offsets)));
  RETURN_IF_ERROR(bench->Synchronize());
  std::fill(offsets.begin() + held + 1, offsets.end(), offsets[held]);
  groups.offsets = bench.Upload(offsets);
  return offsets;
}

// The experts' first multiply if `gated`, or else their second. Each rank has `rows`.
absl::StatusOr<Case> ProjectExperts(GpuWorkbench& bench, const RankOfGroup& rank, int layers,
                                    int rows, bool gated) {
  const Model& model = rank.model;
  const int held = model.experts / rank.ranks;
  const int inputs = gated ? model.hidden : model.expert_width;
  const int outputs = gated ? model.expert_width : model.hidden;
  const MatrixFormat format = rank.storage.Of(outputs, inputs);
  const auto make = [&] { return bench.UniformMatrix(format); };
  std::vector<GatedMatrix> firsts(gated ? layers * held : 0);
  std::vector<Matrix> seconds(gated ? 0 : layers * held);
  for (GatedMatrix& first : firsts) first = {make(), make()};
  std::ranges::generate(seconds, make);

  const int all_rows = rows * rank.ranks;
  const int capacity = all_rows * rank.per_row;
  ExpertGroups groups = Assign(bench, model, all_rows, rank.per_row).groups;
  groups.are_block_float8 = IsBlockFloat8(format);
  ASSIGN_OR_RETURN(std::vector<int32_t> offsets, KeepExperts(bench, held, groups));
  const int slots = offsets.back();
  const auto distinct =
      static_cast<double>(std::unique(offsets.begin(), offsets.end()) - offsets.begin() - 1);
  const Rows in = bench.UniformRows(gated ? all_rows : capacity, inputs, Encoding::kBfloat16);
  const Rows out = bench.UniformRows(capacity, outputs, Encoding::kBfloat16);
  const auto queue = [=, &bench, first_table = bench.Upload(firsts),
                      second_table = bench.Upload(seconds)](int turn) {
    const int layer = turn * held;
    if (gated) return bench->ProjectGatedGroups(in, first_table + layer, groups, out);
    return bench->ProjectGroups(in, second_table + layer, groups, out);
  };
  const double matrices = gated ? 2 : 1;
  return Case{queue, layers, matrices * format.bytes() * distinct,
              matrices * inputs * outputs * slots, distinct};
}

// With all the experts on one card.
absl::StatusOr<Case> ProjectExperts(GpuWorkbench& bench, const Sizes& sizes, Storage storage,
                                    int rows, bool gated) {
  return ProjectExperts(bench, {"", sizes.model, kExpertsPerRow, 1, storage}, sizes.layers, rows,
                        gated);
}

// A step's sequences for each turn, and the scattered pages that hold them.
struct PagedSequences {
  static constexpr int kPageTokens = 16;

  int streams;
  int turns;
  std::vector<SequenceRows> all;
  const SequenceRows* sequences;  // the same, on the device
  std::byte* pages;
  const int32_t* page_table;

  // The step has the last `rows` of each sequence.
  PagedSequences(GpuWorkbench& bench, const Sizes& sizes, size_t token_bytes, int stream_count,
                 int length, int rows)
      : streams(stream_count) {
    const int pages_each = DivideRoundingUp(length, kPageTokens);
    const size_t step_bytes = token_bytes * kPageTokens * pages_each * streams;
    turns = ColdCopies(sizes, step_bytes);
    all.resize(static_cast<size_t>(turns) * streams);
    for (int index = 0; index < std::ssize(all); ++index) {
      all[index] = {index % streams * rows, rows, length - rows, index * pages_each};
    }
    std::vector<int32_t> table(all.size() * pages_each);
    std::iota(table.begin(), table.end(), 0);
    std::ranges::shuffle(table, bench.random());
    sequences = bench.Upload(all);
    pages = bench.Allocate(turns * step_bytes);
    page_table = bench.Upload(table);
  }

  SequenceBatch batch(int turn) const { return {sequences + ptrdiff_t{turn} * streams, streams}; }
  Chunks chunks(int turn) const {
    const bool are_long = all.front().row_count >= kLeastChunkRows;
    return Chunks(all).subspan(static_cast<size_t>(turn) * streams, are_long ? streams : 0);
  }
};

Case Attend(GpuWorkbench& bench, const Sizes& sizes, Encoding encoding, int streams, int length,
            int rows) {
  const Model& model = sizes.model;
  const size_t token_bytes = GroupedRowBytes(encoding, model.kv_heads, model.head_size);
  const PagedSequences paged(bench, sizes, token_bytes, streams, length, rows);
  const PagedCache cache{.pages = paged.pages,
                         .page_table = paged.page_table,
                         .encoding = encoding,
                         .page_tokens = PagedSequences::kPageTokens,
                         .kv_heads = model.kv_heads,
                         .head_size = model.head_size};
  const Rows queries =
      bench.UniformRows(streams * rows, model.heads * model.head_size, Encoding::kBfloat16);
  const Rows out = bench.UniformRows(queries.count, queries.width, queries.type);
  return {[=, &bench](int turn) {
            bench->Attend(queries, paged.batch(turn), cache, {.chunks = paged.chunks(turn)}, out);
          },
          paged.turns, 1.0 * token_bytes * length * streams,
          2.0 * queries.count * (length - (rows - 1) / 2.0) * queries.width};
}

// A decode step of DeepSeek-V3, but with any number of heads.
Case AttendToLatents(GpuWorkbench& bench, const Sizes& sizes, int heads) {
  constexpr LatentRowFormat kFormat{Encoding::kBfloat16, 576, 64};
  constexpr int kValueWidth = 512;
  const int streams = sizes.latent_streams;
  const PagedSequences paged(bench, sizes, kFormat.bytes(), streams, sizes.latent_context, 1);
  const LatentAttention attention{
      .recent = {paged.pages, paged.page_table, kFormat, PagedSequences::kPageTokens},
      .value_width = kValueWidth};
  const Rows queries = bench.UniformRows(streams, heads * kFormat.width, kFormat.encoding);
  const Rows out = bench.UniformRows(streams, heads * kValueWidth, kFormat.encoding);
  const double tokens = 1.0 * streams * sizes.latent_context;
  return {[=, &bench](int turn) {
            bench->latent().AttendToLatents(queries, paged.batch(turn), attention, out);
          },
          paged.turns, tokens * kFormat.bytes(), tokens * heads * (kFormat.width + kValueWidth)};
}

// A prompt of DeepSeek-V3's. The arithmetic that it reports is the expanded form's.
Case PrefillMla(GpuWorkbench& bench, const Sizes& sizes, int rows) {
  constexpr LatentRowFormat kFormat{Encoding::kBfloat16, 576, 64};
  constexpr int kLatentSize = 512;
  constexpr int kValueSize = 128;
  constexpr int kQuerySize = 192;
  const int heads = sizes.latent_prefill_heads;
  const PagedSequences paged(bench, sizes, kFormat.bytes(), 1, rows, rows);
  const auto activations = [&](int width) {
    return bench.UniformRows(rows, width, kFormat.encoding);
  };
  const auto matrices = [&](int inputs, int outputs) {
    std::vector<Matrix> table(heads);
    for (Matrix& each : table) each = bench.UniformMatrix({kFormat.encoding, outputs, inputs});
    return HeadMatrices{bench.Upload(table), heads, inputs, outputs};
  };
  MlaAttention mla{.inputs = {.latents = activations(kFormat.width),
                              .latent_rotation = {.head_size = kFormat.width},
                              .queries = activations(heads * kQuerySize),
                              .query_rotation = {.head_size = kQuerySize},
                              .factors = bench.UniformRows(rows, kQuerySize - kValueSize)},
                   .cache = {paged.pages, paged.page_table, kFormat, PagedSequences::kPageTokens},
                   .to_latent = matrices(kValueSize, kLatentSize),
                   .from_latent = matrices(kLatentSize, kValueSize)};
  mla.working = activations(mla.working_width());
  const Rows out = activations(heads * kValueSize);
  return {.queue =
              [=, &bench](int /*turn*/) mutable {
                mla.chunks = paged.chunks(0);
                bench->latent().AttendMla(mla, paged.batch(0), out);
              },
          .read_bytes = 1.0 * rows * kFormat.bytes(),
          .multiply_adds =
              1.0 * rows * heads *
              (2.0 * kLatentSize * kValueSize + (rows + 1) / 2.0 * (kQuerySize + kValueSize))};
}

Case RouteGroupAndCombine(GpuWorkbench& bench, const Model& model, int rows) {
  const Assignments assignments = Assign(bench, model, rows);
  const Rows logits = bench.RandomRows(rows, model.experts);
  const Rows outputs = bench.UniformRows(rows * kExpertsPerRow, model.hidden);
  const Rows out = bench.UniformRows(rows, model.hidden);
  return {[=, &bench](int /*turn*/) {
    const auto& [routing, groups] = assignments;
    bench->Route(logits, {.renormalizes = true}, nullptr, routing);
    bench->GroupByExpert(routing.experts, rows, kExpertsPerRow, groups);
    bench->CombineExperts(outputs, groups.slots, routing, 1, out);
  }};
}

Case RmsNorm(GpuWorkbench& bench, const Model& model, int rows) {
  const Rows in = bench.UniformRows(rows, model.hidden);
  const Rows out = bench.UniformRows(rows, model.hidden);
  return {[=, &bench](int /*turn*/) { bench->RmsNorm(in, {in.floats(), 1e-6F}, out); }};
}

Case Sample(GpuWorkbench& bench, const Model& model, int rows, SamplingRow row) {
  const Rows logits = bench.RandomRows(rows, model.vocabulary, 4);
  const SamplingRow* settings = bench.Upload(std::vector(rows, row));
  auto* tokens = bench.Allocate<int32_t>(rows);
  return {
      [=, &bench](int /*turn*/) { bench->sampling().Sample(logits, settings, nullptr, tokens); }};
}

Case Score(GpuWorkbench& bench, const Model& model) {
  constexpr int kTop = 20;
  const Rows logits = bench.RandomRows(1, model.vocabulary, 4);
  const int32_t* token = bench.Upload<int32_t>({0});
  auto* scores = bench.Allocate<TokenScore>(1 + kTop);
  return {[=, &bench](int /*turn*/) { bench->sampling().Score(logits, token, kTop, scores); }};
}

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
    for (const int heads : {16, 128}) {
      Add(fmt::format("AttendToLatents/heads:{}", heads), sizes_.latent_streams,
          [=, this](auto& bench) { return AttendToLatents(bench, sizes_, heads); },
          {.decodes = true});
    }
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
    Add("AttendToLatents/library/heads:128", sizes_.latent_streams,
        [this](auto& bench) { return AttendToLatents(bench, sizes_, 128); },
        {.decodes = true, .by_library = true});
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

  void AddAttend(int streams, int length, int rows, Encoding cache = Encoding::kBfloat16) {
    Add(fmt::format("Attend{}/context:{}", IsQuantized(cache) ? "/fp8" : "", length),
        streams * rows,
        [=, this](auto& bench) { return Attend(bench, sizes_, cache, streams, length, rows); });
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
  std::unique_ptr<CudaDevice> library_device_;  // with the libraries' FP8 multiplies
  double copy_bandwidth_ = 0;
  bool failed_ = false;
};

}  // namespace
}  // namespace conclave::kernels

int main(int argc, char** argv) {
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
