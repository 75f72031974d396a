// The CPU kernels on the shapes of Granite 3.1 1B-A400M, Qwen3-30B-A3B and DeepSeek, by the clock.
// Weights and caches are taken in turn from more memory than a processor caches, as in a real step.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include <benchmark/benchmark.h>

#include "bench/model_shapes.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/hyper_connection_row.h"
#include "kernels/latent_operations.h"
#include "kernels/sampling_operations.h"
#include "kernels/self_check/random_matrix.h"

namespace conclave::kernels {
namespace {

using benchmark::Counter;
using benchmark::State;
using self_check::RandomHostMatrix;

constexpr size_t kColdBytes = 512 << 20;

// A device, with as many threads as the benchmark's first argument, and made-up operands for it.
// Its memory is host memory, so they are written in place.
class Workbench {
 public:
  explicit Workbench(State& state)
      : device_(MakeCpuDevice(static_cast<int>(state.range(0)), Activations::kRounded)) {
    state.SetLabel(std::string(device_->description()));
  }

  Device* operator->() { return device_.get(); }
  std::mt19937& random() { return random_; }

  template <typename Value = std::byte>
  Value* Allocate(size_t count, Device::Usage usage = Device::Usage::kFilledAtOnce) {
    memory_.push_back(device_->Allocate(count * sizeof(Value), usage).value());
    return reinterpret_cast<Value*>(memory_.back().get());
  }

  Rows RandomRows(int count, int width, float deviation = 1) {
    const Rows rows{Allocate<float>(static_cast<size_t>(count) * width), count, width};
    std::normal_distribution<float> normal(0, deviation);
    std::generate(rows.floats(), rows.row(count), [&] { return normal(random_); });
    return rows;
  }

 private:
  std::unique_ptr<Device> device_;
  std::vector<DeviceMemory> memory_;
  std::mt19937 random_;
};

// A table holds FP4's values.
HostMatrix RandomWeight(const MatrixFormat& format) {
  HostMatrix weight = RandomHostMatrix(format, 0);
  weight.table = kFloat4Values;
  return weight;
}

void Report(State& state, double bytes, double multiply_adds) {
  state.counters["bytes"] = Counter(bytes, Counter::kIsIterationInvariantRate);
  if (multiply_adds == 0) return;
  state.counters["FLOP"] = Counter(2 * multiply_adds, Counter::kIsIterationInvariantRate);
}

// The ceiling for decode: one load from each cache line, fetched as far ahead as the kernels do.
void PlainRead(State& state) {
  constexpr size_t kTaskWords = (1 << 20) / sizeof(uint64_t);
  constexpr size_t kLineWords = 64 / sizeof(uint64_t);
  constexpr size_t kAheadWords = 4096 / sizeof(uint64_t);
  constexpr size_t kWords = kColdBytes / sizeof(uint64_t);
  Workbench bench(state);
  cpu::ThreadPool pool(static_cast<int>(state.range(0)));
  auto* words = bench.Allocate<uint64_t>(kWords + kAheadWords);
  std::memset(words, 1, kColdBytes);
  while (state.KeepRunning()) {
    pool.ForEach(kWords / kTaskWords, kTaskWords, [&](int task) {
      const uint64_t* first = words + task * kTaskWords;
      uint64_t sum = 0;
      for (size_t word = 0; word < kTaskWords; word += kLineWords) {
        __builtin_prefetch(first + word + kAheadWords);
        sum += first[word];
      }
      benchmark::DoNotOptimize(sum);
    });
  }
  Report(state, kColdBytes, 0);
}

void Project(State& state, MatrixFormat format) {
  Workbench bench(state);
  const int rows = static_cast<int>(state.range(1));
  const HostMatrix values = RandomWeight(format);
  std::vector<Matrix> weights(DivideRoundingUp(kColdBytes, format.bytes()));
  for (Matrix& weight : weights) {
    weight = bench->PackMatrix(values, bench.Allocate(bench->PackedBytes(format)));
  }
  const Rows in = bench.RandomRows(rows, format.columns);
  const Rows out = bench.RandomRows(rows, format.rows);
  for (size_t turn = 0; state.KeepRunning(); ++turn) {
    const Projection projection{.weight = weights[turn % weights.size()], .out = out};
    bench->Project(in, {&projection, 1});
  }
  Report(state, format.bytes(), 1.0 * rows * format.rows * format.columns);
}

// A whole layer of experts, from the router's logits to the combined output.
void Experts(State& state, Model model, Storage storage) {
  Workbench bench(state);
  const int rows = static_cast<int>(state.range(1));
  const int assignments = rows * kExpertsPerRow;
  const HostMatrix widen = RandomWeight(storage.Of(model.expert_width, model.hidden));
  const HostMatrix narrow = RandomWeight(storage.Of(model.hidden, model.expert_width));
  const size_t bytes = bench->PackedBytes(widen.format);
  const size_t layers = DivideRoundingUp(kColdBytes, 3 * bytes * model.experts);
  std::vector<GatedMatrix> firsts;
  std::vector<Matrix> seconds;
  while (firsts.size() < layers * model.experts) {
    std::byte* memory = bench.Allocate(3 * bytes);
    firsts.push_back({bench->PackMatrix(widen, memory), bench->PackMatrix(widen, memory + bytes)});
    seconds.push_back(bench->PackMatrix(narrow, memory + 2 * bytes));
  }
  constexpr int kRoutings = 251;
  const Rows logits = bench.RandomRows(rows + kRoutings, model.experts);
  const Rows in = bench.RandomRows(rows, model.hidden);
  const Rows hidden = bench.RandomRows(assignments, model.expert_width);
  const Rows outputs = bench.RandomRows(assignments, model.hidden);
  const Rows out = bench.RandomRows(rows, model.hidden);
  const Routing routing{bench.Allocate<int32_t>(assignments), bench.Allocate<float>(assignments),
                        kExpertsPerRow};
  const ExpertGroups groups{model.experts, bench.Allocate<int32_t>(model.experts + 1),
                            bench.Allocate<int32_t>(assignments),
                            bench.Allocate<int32_t>(assignments)};
  double active = 0;
  for (int turn = 0; state.KeepRunning(); ++turn) {
    const size_t first = turn % layers * model.experts;
    bench->Route(logits.slice(turn % kRoutings, rows), {.renormalizes = true}, nullptr, routing);
    bench->GroupByExpert(routing.experts, rows, kExpertsPerRow, groups);
    bench->ProjectGatedGroups(in, &firsts[first], groups, hidden);
    bench->ProjectGroups(hidden, &seconds[first], groups, outputs);
    bench->CombineExperts(outputs, groups.slots, routing, 1, out);
    for (int expert = 0; expert < model.experts; ++expert) {
      if (groups.offsets[expert + 1] > groups.offsets[expert]) ++active;
    }
  }
  Report(state, 3 * active * bytes / state.iterations(),
         3.0 * assignments * model.hidden * model.expert_width);
}

// The last rows of a sequence of 2,048 tokens, whose pages are scattered.
void Attend(State& state, Model model) {
  constexpr int kLength = 2048;
  constexpr int kPageTokens = 16;
  Workbench bench(state);
  const int rows = static_cast<int>(state.range(1));
  const size_t token_bytes = 2 * sizeof(uint16_t) * model.kv_heads * model.head_size;
  std::vector<int32_t> page_table(kColdBytes / token_bytes / kPageTokens);
  std::iota(page_table.begin(), page_table.end(), 0);
  std::ranges::shuffle(page_table, bench.random());
  const PagedCache cache{.pages = bench.Allocate(kColdBytes, Device::Usage::kGrowing),
                         .page_table = page_table.data(),
                         .encoding = Encoding::kBfloat16,
                         .page_tokens = kPageTokens,
                         .kv_heads = model.kv_heads,
                         .head_size = model.head_size};
  std::memset(cache.pages, 0x3C, kColdBytes);
  const Rows queries = bench.RandomRows(rows, model.heads * model.head_size);
  const Rows out = bench.RandomRows(rows, queries.width);
  SequenceRows sequence{.row_count = rows, .first_position = kLength - rows};
  while (state.KeepRunning()) {
    bench->Attend(queries, {&sequence, 1}, cache, {}, out);
    sequence.table_offset += kLength / kPageTokens;
    sequence.table_offset %= static_cast<int32_t>(page_table.size());
  }
  Report(state, token_bytes * kLength, 2.0 * rows * (kLength - (rows - 1) / 2.0) * queries.width);
}

LatentCache RandomLatents(Workbench& bench, LatentRowFormat format, int rows) {
  constexpr int kPageRows = 16;
  const int pages = rows / kPageRows;
  const std::span page_table(bench.Allocate<int32_t>(pages), pages);
  std::iota(page_table.begin(), page_table.end(), 0);
  std::ranges::shuffle(page_table, bench.random());
  const LatentCache cache{bench.Allocate(rows * format.bytes()), page_table.data(), format,
                          kPageRows};
  const SequenceRows all{.row_count = rows};
  bench->latent().StoreLatents(bench.RandomRows(rows, format.width), {&all, 1}, cache);
  return cache;
}

// The last rows of 2,048 tokens. Arithmetic bounds this and the next, so their caches stay warm.
void AttendToLatents(State& state, int heads, Encoding encoding) {
  constexpr int kLength = 2048;
  Workbench bench(state);
  const int rows = static_cast<int>(state.range(1));
  const LatentRowFormat format{encoding, 576, 64};
  const LatentAttention attention{
      .recent = RandomLatents(bench, format, kLength), .score_scale = 0.1F, .value_width = 512};
  const Rows queries = bench.RandomRows(rows, heads * format.width);
  const Rows out = bench.RandomRows(rows, heads * attention.value_width);
  const SequenceRows sequence{.row_count = rows, .first_position = kLength - rows};
  while (state.KeepRunning()) {
    bench->latent().AttendToLatents(queries, {&sequence, 1}, attention, out);
  }
  Report(state, format.bytes() * kLength,
         rows * (kLength - (rows - 1) / 2.0) * (queries.width + out.width));
}

// V4 Flash's indexer, at 32,768 tokens.
void SelectEntries(State& state) {
  constexpr int kEntries = 8192;
  constexpr int kHeads = 64;
  constexpr LatentRowFormat kFormat{Encoding::kFloat8, 128};
  Workbench bench(state);
  const int rows = static_cast<int>(state.range(1));
  EntrySearch search{bench.RandomRows(rows, kHeads * kFormat.width), bench.RandomRows(rows, kHeads),
                     RandomLatents(bench, kFormat, kEntries), 512};
  search.keys.tokens_per_row = 4;
  const SequenceRows sequence{.row_count = rows, .first_position = 4 * kEntries - rows};
  auto* out = bench.Allocate<int32_t>(rows * search.count);
  while (state.KeepRunning()) bench->latent().SelectEntries(search, {&sequence, 1}, out);
  Report(state, kFormat.bytes() * kEntries, 1.0 * rows * kEntries * search.queries.width);
}

// One of V4 Flash's, with its projection warm.
void HyperConnect(State& state) {
  constexpr int kStreams = 4;
  constexpr int kHidden = 4096;
  Workbench bench(state);
  const int rows = static_cast<int>(state.range(1));
  const Rows streams = bench.RandomRows(rows, kStreams * kHidden);
  const Rows returns = bench.RandomRows(rows, ReturnsWidth(kStreams));
  const Rows projection = bench.RandomRows(kStreams + returns.width, streams.width, 0.01F);
  const float* small = bench.RandomRows(1, projection.count).floats();
  const HyperConnection connection{projection.floats(), small, small, kStreams, 20, 1e-6F, 1e-6F};
  const Rows input = bench.RandomRows(rows, kHidden);
  const Rows output = bench.RandomRows(rows, kHidden);
  while (state.KeepRunning()) {
    bench->latent().ReadStreams(streams, connection, returns, input);
    bench->latent().WriteStreams(output, returns, streams);
  }
  const double weights = 1.0 * projection.count * projection.width;
  Report(state, sizeof(float) * weights, rows * weights);
}

void Sample(State& state, SamplingRow row) {
  Workbench bench(state);
  const Rows logits = bench.RandomRows(1, kQwen3.vocabulary, 4);
  for (int32_t token = 0; state.KeepRunning(); ++row.position) {
    bench->sampling().Sample(logits, &row, nullptr, &token);
  }
}

void Score(State& state) {
  constexpr int kTop = 20;
  Workbench bench(state);
  const Rows logits = bench.RandomRows(1, kQwen3.vocabulary, 4);
  int32_t token = 0;
  const SamplingRow greedy;
  bench->sampling().Sample(logits, &greedy, nullptr, &token);
  auto* scores = bench.Allocate<TokenScore>(1 + kTop);
  while (state.KeepRunning()) bench->sampling().Score(logits, &token, kTop, scores);
}

// Into fresh memory, as at start-up, so page faults count.
void Load(State& state, Storage storage, bool pack) {
  Workbench bench(state);
  const HostMatrix from = RandomHostMatrix(storage.Of(3 * 768, 2048), 0);
  std::vector<DeviceMemory> loaded(kColdBytes / from.values.size());
  for (size_t turn = 0; state.KeepRunning(); ++turn) {
    DeviceMemory& to = loaded[turn % loaded.size()];
    to = bench->Allocate(bench->PackedBytes(from.format), Device::Usage::kFilledAtOnce).value();
    if (pack) {
      bench->PackMatrix(from, to.get());
    } else {
      bench->Upload(from.values, to.get());
    }
  }
  Report(state, pack ? from.format.bytes() : from.values.size(), 0);
}

template <int... ThreadCounts>
void WithThreads(benchmark::internal::Benchmark* cases) {
  cases->ArgName("threads")->ArgsProduct({{ThreadCounts...}});
  cases->UseRealTime()->Unit(benchmark::kMicrosecond);
}

template <int... RowCounts>
void WithRows(benchmark::internal::Benchmark* cases) {
  cases->ArgNames({"threads", "rows"})->ArgsProduct({{1, 2}, {RowCounts...}});
  cases->UseRealTime()->Unit(benchmark::kMicrosecond);
}

constexpr Storage kSymmetricInt4Weights{Encoding::kInt4, {1, 32, ScaleType::kFloat16}};
constexpr MatrixFormat Square(Storage storage) { return storage.Of(2048, 2048); }
constexpr MatrixFormat kGraniteHead{Encoding::kBfloat16, kGranite.vocabulary, kGranite.hidden};
constexpr MatrixFormat kQwen3Head{Encoding::kFloat16, kQwen3.vocabulary / 8, kQwen3.hidden};

BENCHMARK(PlainRead)->Apply(WithThreads<1, 2>);
BENCHMARK_CAPTURE(Project, bfloat16, Square(kBfloat16Weights))
    ->Apply(WithRows<1, 2, 3, 4, 6, 16, 512>);
BENCHMARK_CAPTURE(Project, float16, Square({Encoding::kFloat16}))->Apply(WithRows<1, 512>);
BENCHMARK_CAPTURE(Project, float32, Square({Encoding::kFloat32}))->Apply(WithRows<1, 512>);
BENCHMARK_CAPTURE(Project, fp8, Square(kFp8Weights))->Apply(WithRows<1, 512>);
BENCHMARK_CAPTURE(Project, int8, Square(kInt8Weights))->Apply(WithRows<1, 512>);
BENCHMARK_CAPTURE(Project, int4, Square(kInt4Weights))->Apply(WithRows<1, 2, 3, 4, 6, 16, 512>);
BENCHMARK_CAPTURE(Project, q4_0, Square(kSymmetricInt4Weights))->Apply(WithRows<1, 16, 512>);
BENCHMARK_CAPTURE(Project, int4_permuted, Square(kPermutedInt4Weights))->Apply(WithRows<1, 512>);
BENCHMARK_CAPTURE(Project, mxfp4, Square(kMxfp4Weights))->Apply(WithRows<1, 512>);
BENCHMARK_CAPTURE(Project, nvfp4, Square(kNvfp4Weights))->Apply(WithRows<1, 512>);
BENCHMARK_CAPTURE(Project, granite_head, kGraniteHead)->Apply(WithRows<1>);
BENCHMARK_CAPTURE(Project, qwen3_head, kQwen3Head)->Apply(WithRows<1, 8, 16>);
BENCHMARK_CAPTURE(Experts, granite, kGranite, kBfloat16Weights)->Apply(WithRows<1, 16, 512>);
BENCHMARK_CAPTURE(Experts, qwen3, kQwen3, kBfloat16Weights)->Apply(WithRows<1, 16, 512>);
BENCHMARK_CAPTURE(Experts, qwen3_fp8, kQwen3, kFp8Weights)->Apply(WithRows<1, 16, 512>);
BENCHMARK_CAPTURE(Experts, qwen3_int4, kQwen3, kInt4Weights)->Apply(WithRows<1, 16, 512>);
BENCHMARK_CAPTURE(Experts, qwen3_q4_0, kQwen3, kSymmetricInt4Weights)->Apply(WithRows<1, 16, 512>);
BENCHMARK_CAPTURE(Experts, qwen3_mxfp4, kQwen3, kMxfp4Weights)->Apply(WithRows<1, 16, 512>);
BENCHMARK_CAPTURE(Attend, granite, kGranite)->Apply(WithRows<1, 512>);
BENCHMARK_CAPTURE(Attend, qwen3, kQwen3)->Apply(WithRows<1, 512>);
BENCHMARK_CAPTURE(AttendToLatents, v2_lite, 16, Encoding::kBfloat16)->Apply(WithRows<1, 64>);
BENCHMARK_CAPTURE(AttendToLatents, v3, 128, Encoding::kBfloat16)->Apply(WithRows<1, 64>);
BENCHMARK_CAPTURE(AttendToLatents, v3_fp8, 128, Encoding::kFloat8)->Apply(WithRows<1, 64>);
BENCHMARK(SelectEntries)->Apply(WithRows<1, 64>);
BENCHMARK(HyperConnect)->Apply(WithRows<1, 64>);
BENCHMARK_CAPTURE(Sample, greedy, SamplingRow{})->Apply(WithThreads<1>);
BENCHMARK_CAPTURE(Sample, unfiltered, SamplingRow{.temperature = 1})->Apply(WithThreads<1>);
BENCHMARK_CAPTURE(Sample, top_k, SamplingRow{.temperature = 1, .top_k = 50})->Apply(WithThreads<1>);
BENCHMARK_CAPTURE(Sample, top_p, SamplingRow{.temperature = 1, .top_p = 0.9F})
    ->Apply(WithThreads<1>);
BENCHMARK(Score)->Apply(WithThreads<1>);
BENCHMARK_CAPTURE(Load, copy, kBfloat16Weights, false)->Apply(WithThreads<1>);
BENCHMARK_CAPTURE(Load, pack, kBfloat16Weights, true)->Apply(WithThreads<1, 2>);
BENCHMARK_CAPTURE(Load, pack_fp8, kFp8Weights, true)->Apply(WithThreads<1, 2>);
BENCHMARK_CAPTURE(Load, pack_int4, kInt4Weights, true)->Apply(WithThreads<1, 2>);
BENCHMARK_CAPTURE(Load, pack_nvfp4, kNvfp4Weights, true)->Apply(WithThreads<1, 2>);

}  // namespace
}  // namespace conclave::kernels
