// The stand-in for kernels/cuda/libraries/flashinfer_gqa.cu. It follows the schedule as the real
// kernels do, so a wrong one gives wrong results.

#include "kernels/cuda/libraries/flashinfer_gqa.h"

#include <algorithm>
#include <vector>

#include "tests/cuda_host/attention_sums.h"
#include "tests/cuda_host/devices.h"
#include "tests/cuda_host/memory.h"
#include "tests/cuda_host/stream.h"

namespace conclave::kernels::cuda_host {
namespace {

constexpr size_t kHeadSize = cuda::kGqaHeadSize;

// The keys or the values of one head, from `begin` to `end` of a sequence.
std::vector<float> LoadCached(const cuda::PagedGqa& gqa, const void* rows, const void* scales,
                              int sequence, int kv_head, int begin, int end) {
  const int32_t* first_page = gqa.schedule.first_page;
  std::vector<float> values;
  for (int position = begin; position < end; ++position) {
    const int entry = first_page[sequence] + position / gqa.page_tokens;
    if (entry >= first_page[gqa.schedule.sequences]) {
      Violation("entry {} of the page table lies past the schedule's end of it", entry);
    }
    const size_t page = gqa.page_table[entry];
    const size_t offset = (page * gqa.kv_heads + kv_head) * gqa.head_bytes;
    const uint8_t* head = static_cast<const uint8_t*>(rows) + offset;
    const size_t row = position % gqa.page_tokens;
    if (scales == nullptr) {
      AppendRow(head, row, kHeadSize, values);
    } else {
      const float scale = static_cast<const float*>(scales)[offset / sizeof(float) + row];
      AppendCodes(head + row * kHeadSize, kHeadSize, scale, values);
    }
  }
  return values;
}

void RunBlock(const cuda::PagedGqa& gqa, int piece, int kv_head, Fault fault) {
  const cuda::GqaSchedule& schedule = gqa.schedule;
  const int sequence = schedule.sequence[piece];
  const int rows = schedule.row_count[sequence];
  const int context = schedule.context[sequence];
  const int group = gqa.heads / gqa.kv_heads;
  if (schedule.query_tile[piece] != 0 || rows * group > cuda::kGqaTileQueries) {
    Violation("a piece has one tile of queries: found {} rows of {}", rows, group);
  }
  const int earlier_seen = gqa.window > 0 ? gqa.window - 1 : context;
  const int tokens = *schedule.piece_tokens;
  const int pieces =
      (std::min(context, earlier_seen + cuda::kGqaTileQueries) + tokens - 1) / tokens;
  const int start = std::max(context - rows - earlier_seen, 0) + schedule.split[piece] * tokens;
  const int begin = std::min(start, context);
  const int end = std::min(start + tokens, context);
  const auto keys = LoadCached(gqa, gqa.keys, gqa.key_scales, sequence, kv_head, begin, end);
  const auto values = LoadCached(gqa, gqa.values, gqa.value_scales, sequence, kv_head, begin, end);

  for (int index = 0; index < rows * group; ++index) {
    const int row = index / group;
    const int head = kv_head * group + index % group;
    const int position = context - rows + row;
    std::vector<float> query;
    AppendRow(gqa.queries, (schedule.first_row[sequence] + row) * gqa.heads + head, kHeadSize,
              query);
    std::vector<float> scores;
    std::vector<float> seen;
    for (int at = std::max(begin, position - earlier_seen); at < std::min(end, position + 1);
         ++at) {
      const ptrdiff_t first = (at - begin) * ptrdiff_t{kHeadSize};
      scores.push_back(ScoreScale(gqa.score_scale, fault) *
                       Dot(query.data(), &keys[first], kHeadSize));
      seen.insert(seen.end(), values.begin() + first, values.begin() + first + kHeadSize);
    }
    const int partial =
        (schedule.first_partial[sequence] + row * pieces + schedule.split[piece]) * gqa.heads +
        head;
    gqa.partial_totals[partial] =
        WriteAverage(scores, seen, kHeadSize, gqa.partial_outs, partial, kHeadSize);
    Account(fault, 2 * seen.size());
  }
}

void RunPieces(const cuda::PagedGqa& gqa, Fault fault) {
  // Blocks read ahead in it, whatever it holds.
  CheckAllocated("the page table", gqa.page_table,
                 sizeof(int32_t) * gqa.schedule.first_page[gqa.schedule.sequences]);
  for (int piece = 0; piece < gqa.schedule.most_pieces; ++piece) {
    if (!gqa.schedule.is_used[piece]) continue;
    for (int kv_head = 0; kv_head < gqa.kv_heads; ++kv_head) RunBlock(gqa, piece, kv_head, fault);
  }
}

void Merge(const cuda::PagedGqa& gqa) {
  for (int index = 0; index < gqa.rows * gqa.heads; ++index) {
    const int32_t* bounds = gqa.schedule.first_partial_of_row + index / gqa.heads;
    if (bounds[0] < 0 || bounds[0] > bounds[1]) {
      Violation("a row has the partial results from {} to {}", bounds[0], bounds[1]);
    }
    std::vector<float> totals;
    std::vector<float> outs;
    for (int partial = bounds[0]; partial < bounds[1]; ++partial) {
      totals.push_back(gqa.partial_totals[partial * gqa.heads + index % gqa.heads]);
      AppendRow(gqa.partial_outs, partial * gqa.heads + index % gqa.heads, kHeadSize, outs);
    }
    WriteAverage(totals, outs, kHeadSize, gqa.out, index, kHeadSize);
  }
}

}  // namespace
}  // namespace conclave::kernels::cuda_host

const char* conclave::kernels::cuda::GqaWithFlashInfer(cudaStream_t stream, const PagedGqa& gqa) {
  using namespace cuda_host;  // NOLINT(google-build-using-namespace)
  if (!IsHopper()) Violation("FlashInfer's GQA is compiled only for sm_90a");
  if (gqa.head_bytes % 16 != 0) Violation("heads are {} bytes apart", gqa.head_bytes);
  for (const void* operand : {gqa.queries, gqa.keys, gqa.values, gqa.out, gqa.partial_outs}) {
    CheckAligned("an operand of GQA", operand, 16);
  }
  const Fault fault = FaultOf("CONCLAVE_CUDA_HOST_FLASHINFER_FAULT");
  if (fault == Fault::kError) return "invalid argument";
  Enqueue(stream, [=] { RunPieces(gqa, fault); });
  Enqueue(stream, [=] { Merge(gqa); });
  return nullptr;
}
