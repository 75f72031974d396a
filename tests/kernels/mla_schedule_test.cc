// Two planners for the stand-in for FlashInfer's MLA. The library's own shows that the stand-in
// reads a schedule as the real kernel does, and so that it can judge ours.
#include <random>

#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/libraries/flashinfer_mla.h"
#include "kernels/cuda/trial/attention_jobs.h"
#include "tests/kernels/flashinfer_planners.h"
#include "tests/status_expectations.h"

namespace conclave::kernels::cuda {
namespace {

using self_check::Probe;
using Parts = std::vector<ChunkedStep::Part>;

constexpr float kScoreScale = 0.3F;

struct Decode {
  Decode(Probe& probe, const Parts& parts, int heads, int padding) : step(probe, parts) {
    constexpr LatentRowFormat kFormat{Encoding::kBfloat16, kMlaRowSize};
    cache = {probe.Allocate(kFormat.bytes() * step.pages * kPageTokenMultiple), step.page_table,
             kFormat, kPageTokenMultiple};
    for (const auto& [batch, rows] :
         {std::pair{step.earlier_batch, step.earlier_rows}, {step.batch, step.rows}}) {
      probe.Run(&LatentOperations::StoreLatents, probe.RandomActivations(rows, kMlaRowSize), batch,
                cache);
    }
    queries = probe.RandomActivations(step.rows + padding, heads * kMlaRowSize);
    out = probe.RandomActivations(queries.count, heads * kMlaLatentSize);
  }

  void AttendAndObserve(Probe& probe) const {
    probe.Run(&LatentOperations::AttendToLatents, queries, step.batch,
              {.recent = cache, .score_scale = kScoreScale, .value_width = kMlaLatentSize}, out);
    probe.Observe(out);
  }

  ChunkedStep step;
  LatentCache cache;
  Rows queries;
  Rows out;
};

// Every part has one row, which needs no mask.
PagedMla PlanOnHost(Probe& probe, const Decode& decode, const Parts& parts, int heads) {
  auto [first_rows, first_pages, row_counts, contexts] = PlannerInputs(parts);
  constexpr size_t kPartialBytes = size_t{32} << 20;
  std::byte* partials = probe.Allocate(kPartialBytes);
  std::vector<int32_t> arrays(1 << 18);
  flashinfer::MLAPlanInfo plan;
  size_t used = 0;
  EXPECT_EQ(flashinfer::MLAPlan(partials, kPartialBytes, arrays.data(), arrays.data(),
                                sizeof(int32_t) * arrays.size(), plan, used, first_rows.data(),
                                first_pages.data(), contexts.data(), parts.size(), heads,
                                kMlaLatentSize, /*causal=*/false, /*stream=*/nullptr),
            cudaSuccess);
  const auto at = [start = probe.Upload(arrays)](int64_t offset) {
    return start + offset / sizeof(int32_t);
  };
  return {.queries = decode.queries.data,
          .pages = decode.cache.pages,
          .page_table = decode.cache.page_table,
          .out = decode.out.data,
          .partial_outs = partials + plan.partial_o_offset,
          .partial_totals = reinterpret_cast<float*>(partials + plan.partial_lse_offset),
          .heads = heads,
          .page_rows = kPageTokenMultiple,
          .score_scale = kScoreScale,
          .schedule = {.clusters = static_cast<int>(plan.num_blks_y),
                       .cluster_blocks = static_cast<int>(plan.num_blks_x),
                       .first_piece = at(plan.work_indptr_offset),
                       .first_row = at(plan.q_indptr_offset),
                       .row_count = at(plan.q_len_offset),
                       .first_query = at(plan.q_start_offset),
                       .first_page = at(plan.kv_indptr_offset),
                       .context = at(plan.kv_len_offset),
                       .begin = at(plan.kv_start_offset),
                       .end = at(plan.kv_end_offset),
                       .first_partial = at(plan.partial_indptr_offset),
                       .merged_begin = at(plan.merge_packed_offset_start_offset),
                       .merged_end = at(plan.merge_packed_offset_end_offset),
                       .partials_begin = at(plan.merge_partial_packed_offset_start_offset),
                       .partials_end = at(plan.merge_partial_packed_offset_end_offset),
                       .partials_stride = at(plan.merge_partial_stride_offset)}};
}

class MlaScheduleTest : public testing::TestWithParam<std::tuple<int, int>> {
 protected:
  MlaScheduleTest() {
    setenv("CONCLAVE_CUDA_HOST_CAPABILITY", "90", 1);
    setenv("CONCLAVE_CUDA_HOST_PROCESSORS", std::to_string(std::get<0>(GetParam())).c_str(), 1);
    gpu_ = MakeCudaDevice({.libraries = {Library::kMlaDecode}}).value();
  }

  static int heads() { return std::get<1>(GetParam()); }

  void ExpectTheCpusResults(const Probe& found, const Parts& parts, int padding) {
    ASSERT_TRUE(IsOk(found.status()));
    const std::unique_ptr<Device> cpu = MakeCpuDevice(1);
    Probe expected(*cpu);
    Decode(expected, parts, heads(), padding).AttendAndObserve(expected);
    // A partial result and the output are each rounded to bfloat16.
    EXPECT_TRUE(IsOk(Compare(found, expected, 0x1p-7F, "the CPU's")));
  }

  void CheckOwnPlanner(const Parts& parts, int padding) {
    Probe found(*gpu_);
    const uint64_t jobs_before = gpu_->library_jobs();
    Decode(found, parts, heads(), padding).AttendAndObserve(found);
    EXPECT_EQ(gpu_->library_jobs(), jobs_before + 1);
    ExpectTheCpusResults(found, parts, padding);
  }

  std::unique_ptr<CudaDevice> gpu_;
};

// Multiprocessors, and heads.
INSTANTIATE_TEST_SUITE_P(, MlaScheduleTest,
                         testing::Values(std::tuple{4, 128}, std::tuple{7, 33},
                                         std::tuple{132, 70}));

TEST_P(MlaScheduleTest, TheLibrarysPlanner) {
  const Parts parts = {{0, 1}, {1100, 1}, {63, 1}, {64, 1}, {400, 1}};
  Probe found(*gpu_);
  const Decode decode(found, parts, heads(), /*padding=*/0);
  ASSERT_EQ(MlaWithFlashInfer(gpu_->stream(), PlanOnHost(found, decode, parts, heads())), nullptr);
  found.Observe(decode.out);
  ExpectTheCpusResults(found, parts, /*padding=*/0);
}

TEST_P(MlaScheduleTest, OursWithDraftsAndPadding) {
  std::minstd_rand random(heads());
  for (int round = 0; round < 4; ++round) {
    Parts parts(1 + round * 2);
    for (ChunkedStep::Part& part : parts) {
      part = {static_cast<int>(1 + random() % (32 << random() % 6)),
              static_cast<int>(1 + random() % 2)};
    }
    parts.push_back({0, 0});
    CheckOwnPlanner(parts, /*padding=*/round);
  }
}

TEST_P(MlaScheduleTest, OursWithMoreRowsThanThePlannerHasThreads) {
  Parts parts(13, {1, 20});
  parts.push_back({700, 1});
  CheckOwnPlanner(parts, /*padding=*/0);
}

}  // namespace
}  // namespace conclave::kernels::cuda
