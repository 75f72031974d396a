#include "bench/gpu_cases.h"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"
#include "base/cache_rows.h"
#include "base/status.h"
#include "kernels/latent_operations.h"
#include "kernels/sampling_operations.h"

namespace conclave::kernels {
namespace {

int ColdCopies(const Sizes& sizes, size_t bytes) {
  return static_cast<int>(DivideRoundingUp(sizes.cold_bytes, bytes));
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

// A step's sequences, and for each turn the scattered pages that hold them. Turns share the batch,
// as the layers of a pass do, so a library's planning is not timed with each.
struct PagedSequences {
  static constexpr int kPageTokens = 16;

  int turns;
  std::vector<SequenceRows> sequences;
  SequenceBatch batch;
  std::byte* pages;
  std::vector<const int32_t*> page_tables;  // by turn

  // The step has the last `rows` of each sequence.
  PagedSequences(GpuWorkbench& bench, const Sizes& sizes, size_t token_bytes, int streams,
                 int length, int rows) {
    const int pages_each = DivideRoundingUp(length, kPageTokens);
    const size_t step_pages = static_cast<size_t>(pages_each) * streams;
    const size_t step_bytes = token_bytes * kPageTokens * step_pages;
    turns = ColdCopies(sizes, step_bytes);
    for (int index = 0; index < streams; ++index) {
      sequences.push_back({index * rows, rows, length - rows, index * pages_each});
    }
    std::vector<int32_t> table(turns * step_pages);
    std::iota(table.begin(), table.end(), 0);
    std::ranges::shuffle(table, bench.random());
    batch = {bench.Upload(sequences), streams, NewBatchStamp()};
    pages = bench.Allocate(turns * step_bytes);
    const int32_t* uploaded = bench.Upload(table);
    for (int turn = 0; turn < turns; ++turn) page_tables.push_back(uploaded + turn * step_pages);
  }

  Chunks chunks() const {
    return sequences.front().row_count >= kLeastChunkRows ? Chunks(sequences) : Chunks();
  }
};

}  // namespace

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
  groups.held = {ExpertFormatOf(format), held};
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

absl::StatusOr<Case> ProjectExperts(GpuWorkbench& bench, const Sizes& sizes, Storage storage,
                                    int rows, bool gated) {
  return ProjectExperts(bench, {"", sizes.model, kExpertsPerRow, 1, storage}, sizes.layers, rows,
                        gated);
}

Case Attend(GpuWorkbench& bench, const Sizes& sizes, Encoding encoding, int streams, int length,
            int rows) {
  const Model& model = sizes.model;
  const size_t token_bytes = GroupedRowBytes(encoding, model.kv_heads, model.head_size);
  const PagedSequences paged(bench, sizes, token_bytes, streams, length, rows);
  PagedCache cache{.pages = paged.pages,
                   .encoding = encoding,
                   .page_tokens = PagedSequences::kPageTokens,
                   .kv_heads = model.kv_heads,
                   .head_size = model.head_size};
  const Rows queries =
      bench.UniformRows(streams * rows, model.heads * model.head_size, Encoding::kBfloat16);
  const Rows out = bench.UniformRows(queries.count, queries.width, queries.type);
  return {[=, &bench](int turn) mutable {
            cache.page_table = paged.page_tables[turn];
            bench->Attend(queries, paged.batch, cache, {.chunks = paged.chunks()}, out);
          },
          paged.turns, 1.0 * token_bytes * length * streams,
          2.0 * queries.count * (length - (rows - 1) / 2.0) * queries.width};
}

Case AttendToLatents(GpuWorkbench& bench, const Sizes& sizes, int heads, Encoding cache) {
  const LatentRowFormat format{cache, 576, 64};
  constexpr int kValueWidth = 512;
  const int streams = sizes.latent_streams;
  const PagedSequences paged(bench, sizes, format.bytes(), streams, sizes.latent_context, 1);
  LatentAttention attention{.recent = {paged.pages, nullptr, format, PagedSequences::kPageTokens},
                            .value_width = kValueWidth};
  const Rows queries = bench.UniformRows(streams, heads * format.width, Encoding::kBfloat16);
  const Rows out = bench.UniformRows(streams, heads * kValueWidth, Encoding::kBfloat16);
  const double tokens = 1.0 * streams * sizes.latent_context;
  return {[=, &bench](int turn) mutable {
            attention.recent.page_table = paged.page_tables[turn];
            bench->latent().AttendToLatents(queries, paged.batch, attention, out);
          },
          paged.turns, tokens * format.bytes(), tokens * heads * (format.width + kValueWidth)};
}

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
  MlaAttention mla{
      .inputs = {.latents = activations(kFormat.width),
                 .latent_rotation = {.head_size = kFormat.width},
                 .queries = activations(heads * kQuerySize),
                 .query_rotation = {.head_size = kQuerySize},
                 .factors = bench.UniformRows(rows, kQuerySize - kValueSize)},
      .cache = {paged.pages, paged.page_tables[0], kFormat, PagedSequences::kPageTokens},
      .to_latent = matrices(kValueSize, kLatentSize),
      .from_latent = matrices(kLatentSize, kValueSize)};
  mla.working = activations(mla.working_width());
  const Rows out = activations(heads * kValueSize);
  return {.queue =
              [=, &bench](int /*turn*/) mutable {
                mla.chunks = paged.chunks();
                bench->latent().AttendMla(mla, paged.batch, out);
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

}  // namespace conclave::kernels
