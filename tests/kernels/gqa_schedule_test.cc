// Two planners for the stand-in for FlashInfer's GQA. The library's own shows that the stand-in
// reads a schedule as the real kernels do, and so that it can judge ours.
#include <random>

#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/libraries/flashinfer_gqa.h"
#include "kernels/cuda/trial/attention_jobs.h"
#include "tests/cuda_host/tally.h"
#include "tests/kernels/flashinfer_planners.h"
#include "tests/status_expectations.h"

namespace conclave::kernels::cuda {
namespace {

using self_check::Probe;
using Parts = std::vector<ChunkedStep::Part>;

constexpr int kKvHeads = 2;
constexpr int kHeads = 5 * kKvHeads;
constexpr float kGqaScoreScale = 0.5F;

struct GqaStep {
  GqaStep(Probe& probe, const Parts& parts, int padding)
      : step(probe, parts),
        cache(FilledGqaCache(probe, step, kKvHeads, kGqaHeadSize, Encoding::kBfloat16)),
        queries(probe.RandomActivations(step.rows + padding, kHeads * kGqaHeadSize)),
        out(probe.RandomActivations(queries.count, queries.width)) {}

  void Attend(Probe& probe, int window) const {
    probe.Run(&Device::Attend, queries, step.batch, cache, {kGqaScoreScale, window}, out);
  }

  ChunkedStep step;
  PagedCache cache;
  Rows queries;
  Rows out;
};

PagedGqa PlanOnHost(Probe& probe, const GqaStep& gqa, const Parts& parts, int window) {
  auto [first_rows, first_pages, row_counts, contexts] = PlannerInputs(parts);
  constexpr size_t kPartialBytes = size_t{8} << 20;
  std::byte* partials = probe.Allocate(kPartialBytes);
  std::vector<int32_t> arrays(1 << 16);
  flashinfer::PrefillPlanInfo plan;
  // As its decode does it, which has the same number of rows for every sequence.
  EXPECT_EQ(flashinfer::PrefillPlan(
                partials, kPartialBytes, probe.Upload(arrays), arrays.data(),
                sizeof(int32_t) * arrays.size(), plan, first_rows.data(), first_pages.data(),
                gqa.step.rows, parts.size(), kHeads, kKvHeads, kGqaHeadSize, kGqaHeadSize,
                kPageTokenMultiple, /*enable_cuda_graph=*/true, sizeof(uint16_t), window - 1,
                /*fixed_split_size=*/0, /*disable_split_kv=*/false, /*num_colocated_ctas=*/0,
                /*uniform_q_len=*/parts[0].rows, /*fixed_uniform_q_len=*/false, /*stream=*/nullptr),
            cudaSuccess);
  EXPECT_EQ(plan.cta_tile_q, kGqaTileQueries);
  const auto at = [start = probe.Upload(arrays)](int64_t offset) {
    return start + offset / sizeof(int32_t);
  };
  constexpr size_t kKeyBytes = sizeof(uint16_t) * kPageTokenMultiple * kGqaHeadSize;
  return {.queries = gqa.queries.data,
          .out = gqa.out.data,
          .keys = gqa.cache.pages,
          .values = gqa.cache.pages + kKeyBytes,
          .head_bytes = 2 * kKeyBytes,
          .page_table = gqa.cache.page_table,
          .partial_outs = partials + plan.v_offset,
          .partial_totals = reinterpret_cast<float*>(partials + plan.s_offset),
          .rows = gqa.step.rows,
          .heads = kHeads,
          .kv_heads = kKvHeads,
          .page_tokens = kPageTokenMultiple,
          .window = window,
          .score_scale = kGqaScoreScale,
          .schedule = {.sequences = static_cast<int>(parts.size()),
                       .most_pieces = static_cast<int>(plan.padded_batch_size),
                       .piece_tokens = at(plan.kv_chunk_size_ptr_offset),
                       .is_used = reinterpret_cast<bool*>(at(plan.block_valid_mask_offset)),
                       .sequence = at(plan.request_indices_offset),
                       .split = at(plan.kv_tile_indices_offset),
                       .query_tile = at(plan.qo_tile_indices_offset),
                       .first_row = probe.Upload(first_rows),
                       .row_count = probe.Upload(row_counts),
                       .context = probe.Upload(contexts),
                       .first_partial = at(plan.o_indptr_offset),
                       .first_page = probe.Upload(first_pages),
                       .first_partial_of_row = at(plan.merge_indptr_offset)}};
}

class GqaScheduleTest : public testing::TestWithParam<int> {
 protected:
  GqaScheduleTest() {
    setenv("CONCLAVE_CUDA_HOST_CAPABILITY", "90", 1);
    setenv("CONCLAVE_CUDA_HOST_PROCESSORS", std::to_string(GetParam()).c_str(), 1);
    gpu_ = MakeCudaDevice({.libraries = {Library::kGqaDecode}}).value();
  }

  // Each window is a layer's, in one pass.
  static void RunPass(Probe& probe, const Parts& parts, int padding,
                      const std::vector<int>& windows) {
    const GqaStep gqa(probe, parts, padding);
    for (const int window : windows) {
      gqa.Attend(probe, window);
      probe.Observe(gqa.out);
    }
  }

  static void ExpectTheCpusResults(const Probe& found, const Parts& parts, int padding,
                                   const std::vector<int>& windows) {
    ASSERT_TRUE(IsOk(found.status()));
    const std::unique_ptr<Device> cpu = MakeCpuDevice(1);
    Probe expected(*cpu);
    RunPass(expected, parts, padding, windows);
    // A partial result and the output are each rounded to bfloat16.
    EXPECT_TRUE(IsOk(Compare(found, expected, 0x1p-7F, "the CPU's")));
  }

  void CheckOwnPlanner(const Parts& parts, int padding, const std::vector<int>& windows) {
    Probe found(*gpu_);
    const uint64_t jobs_before = gpu_->library_jobs();
    RunPass(found, parts, padding, windows);
    EXPECT_EQ(gpu_->library_jobs(), jobs_before + windows.size());
    ExpectTheCpusResults(found, parts, padding, windows);
  }

  std::unique_ptr<CudaDevice> gpu_;
};

// Multiprocessors.
INSTANTIATE_TEST_SUITE_P(, GqaScheduleTest, testing::Values(3, 17));

TEST_P(GqaScheduleTest, TheLibrarysPlanner) {
  for (const auto& [rows, window] : {std::pair{1, 0}, {3, 0}, {2, 300}}) {
    const Parts parts = {{0, rows}, {1100, rows}, {127, rows}, {310, rows}};
    Probe found(*gpu_);
    const GqaStep gqa(found, parts, /*padding=*/0);
    ASSERT_EQ(GqaWithFlashInfer(gpu_->stream(), PlanOnHost(found, gqa, parts, window)), nullptr);
    found.Observe(gqa.out);
    ExpectTheCpusResults(found, parts, /*padding=*/0, {window});
  }
}

// Sequences of 4 rows are too wide for the library, and the own kernel takes them.
TEST_P(GqaScheduleTest, OursWithDraftsWindowsAndPadding) {
  std::minstd_rand random(GetParam());
  for (int round = 0; round < 4; ++round) {
    Parts parts(1 + round * 2);
    for (ChunkedStep::Part& part : parts) {
      part = {static_cast<int>(1 + random() % (32 << random() % 6)),
              static_cast<int>(1 + random() % (round + 1))};
    }
    if (round == 3) parts.insert(parts.begin() + 2, {{600, 4}, {700, 1}});
    parts.push_back({0, 0});
    CheckOwnPlanner(parts, /*padding=*/round + 1, {0, 120, 0, 1});
  }
}

TEST_P(GqaScheduleTest, OursWithMoreSequencesThanThePlannerHasThreads) {
  Parts parts(260, {1, 1});
  parts.push_back({700, 1});
  CheckOwnPlanner(parts, /*padding=*/0, {0});
}

TEST_P(GqaScheduleTest, MoreKindsOfLayerThanAreKept) {
  CheckOwnPlanner({{400, 1}, {200, 2}}, /*padding=*/0, {0, 5, 130, 260, 390, 260, 0, 390});
}

TEST_P(GqaScheduleTest, APassPlansOnceForEachKindOfLayer) {
  Probe probe(*gpu_);
  GqaStep gqa(probe, {{400, 1}}, /*padding=*/0);
  const auto kernels_of = [&](uint32_t stamp) {
    gqa.step.batch.stamp = stamp;
    const uint64_t before = cuda_host::GetTally().graph_nodes;
    EXPECT_TRUE(IsOk(gpu_->Capture([&] {
                           for (const int window : {0, 100, 0, 100, 100}) gqa.Attend(probe, window);
                           return probe.status();
                         })
                         .status()));
    return cuda_host::GetTally().graph_nodes - before;
  };
  EXPECT_EQ(kernels_of(NewBatchStamp()), 5 * 2 + 2);
  EXPECT_EQ(kernels_of(NewBatchStamp()), 5 * 2 + 2);
  EXPECT_EQ(kernels_of(0), 5 * 3);
}

}  // namespace
}  // namespace conclave::kernels::cuda
