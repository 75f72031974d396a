// The stand-in for kernels/cuda/libraries/flashinfer_mla.cu. It follows the schedule as the real
// kernel does, so a wrong one gives wrong results.

#include "kernels/cuda/libraries/flashinfer_mla.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "tests/cuda_host/devices.h"
#include "tests/cuda_host/memory.h"
#include "tests/cuda_host/products.h"
#include "tests/cuda_host/stream.h"

namespace conclave::kernels::cuda_host {
namespace {

using cuda::kMlaLatentSize;
using cuda::kMlaRowSize;
using cuda::kMlaTile;

void AppendRow(const void* data, size_t row, size_t width, std::vector<float>& values) {
  for (size_t channel = 0; channel < width; ++channel) {
    values.push_back(LoadOutput(data, row * width + channel, /*is_float32=*/false));
  }
}

// Writes the rows' first channels, averaged under the weights 2^score. Returns the logarithm of
// the weights' sum.
float WriteAverage(const std::vector<float>& scores, const std::vector<float>& rows, size_t width,
                   void* out, size_t out_row) {
  const float largest = scores.empty() ? 0 : std::ranges::max(scores);
  float total = 0;
  std::vector<float> sums(kMlaLatentSize);
  for (size_t row = 0; row < scores.size(); ++row) {
    const float weight = std::exp2(scores[row] - largest);
    total += weight;
    for (size_t channel = 0; channel < sums.size(); ++channel) {
      sums[channel] += weight * rows[row * width + channel];
    }
  }
  for (size_t channel = 0; channel < sums.size(); ++channel) {
    StoreOutput(out, out_row * sums.size() + channel, false, total > 0 ? sums[channel] / total : 0);
  }
  return largest + std::log2(total);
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
    AppendRow(mla.pages, page * mla.page_rows + position % mla.page_rows, kMlaRowSize, cached);
  }
  const float scale =
      std::numbers::log2e_v<float> * mla.score_scale * (fault == Fault::kWrongScales ? 2 : 1);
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
      WriteAverage(scores, cached, kMlaRowSize, mla.out, number);
    } else {
      mla.partial_totals[first + index] =
          WriteAverage(scores, cached, kMlaRowSize, mla.partial_outs, first + index);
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
    WriteAverage(totals, outs, kMlaLatentSize, mla.out, schedule.merged_begin[block] + index);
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
