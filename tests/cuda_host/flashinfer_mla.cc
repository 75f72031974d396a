// The stand-in for kernels/cuda/libraries/flashinfer_mla.cu. It follows the schedule as the real
// kernel does, so a wrong one gives wrong results.

#include "kernels/cuda/libraries/flashinfer_mla.h"

#include <algorithm>
#include <vector>

#include "tests/cuda_host/attention_sums.h"
#include "tests/cuda_host/devices.h"
#include "tests/cuda_host/memory.h"
#include "tests/cuda_host/products.h"
#include "tests/cuda_host/stream.h"

namespace conclave::kernels::cuda_host {
namespace {

using cuda::kMlaLatentSize;
using cuda::kMlaRowSize;
using cuda::kMlaTile;

void AppendCached(const cuda::PagedMla& mla, size_t row, std::vector<float>& values) {
  if (!mla.is_float8) return AppendRow(mla.pages, row, kMlaRowSize, values);
  const auto* rotary = static_cast<const uint8_t*>(mla.pages) + row * cuda::kMlaFloat8RowBytes;
  const uint8_t* codes = rotary + sizeof(uint16_t) * cuda::kMlaRotarySize;
  const auto* scales = reinterpret_cast<const float*>(codes + kMlaLatentSize);
  for (size_t run = 0; run < cuda::kMlaRowScales; ++run) {
    // The kernel narrows it.
    const float scale = Bfloat16ToFloat(FloatToBfloat16(scales[run]));
    AppendCodes(codes + run * kScaleBlock, kScaleBlock, scale, values);
  }
  AppendRow(rotary, 0, cuda::kMlaRotarySize, values);
}

void RunPiece(const cuda::PagedMla& mla, int piece, Fault fault) {
  const cuda::MlaSchedule& schedule = mla.schedule;
  const int begin = schedule.begin[piece];
  const int end = schedule.end[piece];
  if (begin % kMlaTile != 0 || end < begin || end > schedule.context[piece]) {
    Violation("a piece starts at a tile, and ends within its context: found {} to {} of {}", begin,
              end, schedule.context[piece]);
  }
  std::vector<float> cached;
  for (int position = begin; position < end; ++position) {
    const size_t page = mla.page_table[schedule.first_page[piece] + position / mla.page_rows];
    AppendCached(mla, page * mla.page_rows + position % mla.page_rows, cached);
  }
  const float scale = ScoreScale(mla.score_scale, fault);
  const int queries = std::min(schedule.row_count[piece] * mla.heads - schedule.first_query[piece],
                               schedule.cluster_blocks * kMlaTile);
  for (int index = 0; index < queries; ++index) {
    const int number = schedule.first_row[piece] * mla.heads + schedule.first_query[piece] + index;
    std::vector<float> query;
    AppendRow(mla.queries, number, kMlaRowSize, query);
    std::vector<float> scores(end - begin);
    for (size_t seen = 0; seen < scores.size(); ++seen) {
      scores[seen] = scale * Dot(query.data(), &cached[seen * kMlaRowSize], kMlaRowSize);
    }
    if (const int first = schedule.first_partial[piece]; first == cuda::MlaSchedule::kWhole) {
      WriteAverage(scores, cached, kMlaRowSize, mla.out, number, kMlaLatentSize);
    } else {
      mla.partial_totals[first + index] = WriteAverage(
          scores, cached, kMlaRowSize, mla.partial_outs, first + index, kMlaLatentSize);
    }
    Account(fault, scores.size() * (kMlaRowSize + kMlaLatentSize));
  }
}

void RunMerges(const cuda::PagedMla& mla, int block) {
  const cuda::MlaSchedule& schedule = mla.schedule;
  for (int index = 0; index < schedule.merged_end[block] - schedule.merged_begin[block]; ++index) {
    std::vector<float> totals;
    std::vector<float> outs;
    for (int partial = schedule.partials_begin[block] + index;
         partial < schedule.partials_end[block]; partial += schedule.partials_stride[block]) {
      totals.push_back(mla.partial_totals[partial]);
      AppendRow(mla.partial_outs, partial, kMlaLatentSize, outs);
    }
    WriteAverage(totals, outs, kMlaLatentSize, mla.out, schedule.merged_begin[block] + index,
                 kMlaLatentSize);
  }
}

}  // namespace
}  // namespace conclave::kernels::cuda_host

const char* conclave::kernels::cuda::MlaWithFlashInfer(cudaStream_t stream, const PagedMla& mla) {
  using namespace cuda_host;  // NOLINT(google-build-using-namespace)
  if (!IsHopper()) Violation("FlashInfer's MLA is compiled only for sm_90a");
  int multiprocessors = 0;
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, CurrentDevice());
  if (mla.schedule.blocks() < 1 || mla.schedule.blocks() > multiprocessors) {
    Violation("a cooperative launch must fit on the card: found {} blocks for {} multiprocessors",
              mla.schedule.blocks(), multiprocessors);
  }
  for (const void* operand : {mla.queries, mla.pages, mla.out, mla.partial_outs}) {
    CheckAligned("an operand of MLA", operand, 16);
  }
  const Fault fault = FaultOf("CONCLAVE_CUDA_HOST_FLASHINFER_FAULT");
  if (fault == Fault::kError) return "invalid argument";
  Enqueue(stream, [=] {
    const int32_t* starts = mla.schedule.first_piece;
    for (int cluster = 0; cluster < mla.schedule.clusters; ++cluster) {
      if (starts[cluster] < 0 || starts[cluster] > starts[cluster + 1]) {
        Violation("cluster {} has the pieces from {} to {}", cluster, starts[cluster],
                  starts[cluster + 1]);
      }
      for (int piece = starts[cluster]; piece < starts[cluster + 1]; ++piece) {
        RunPiece(mla, piece, fault);
      }
    }
    for (int block = 0; block < mla.schedule.blocks(); ++block) RunMerges(mla, block);
  });
  return nullptr;
}
