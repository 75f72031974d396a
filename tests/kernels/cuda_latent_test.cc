// What only CUDA's latent operations do: refuse some shapes, make do with a fixed scratch, and
// replay.
#include <algorithm>
#include <numeric>

#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/latent/latent_kernels.h"
#include "kernels/hyper_connection_row.h"
#include "tests/kernels/attention_memory.h"
#include "tests/kernels/latent_fixture.h"

namespace conclave::kernels {
namespace {

constexpr LatentRowFormat kFormat{Encoding::kBfloat16, 8};
constexpr int kWidth = kFormat.width;
constexpr int kPageRows = 64;

class CudaLatentTest : public LatentTest {
 protected:
  CudaDevice& gpu() { return static_cast<CudaDevice&>(device()); }
  cuda::Scratch ScratchOf(size_t bytes) { return {Allocate(bytes), bytes}; }
  SequenceBatch BatchOf(int first_position, int rows) {
    return {Upload<SequenceRows>({{0, rows, first_position}}), 1};
  }

  // Stores a few whole pages, of which `page_table` may make a context of any length.
  LatentCache RepeatPages(const std::vector<float>& rows, const std::vector<int32_t>& page_table) {
    const int count = static_cast<int>(rows.size()) / kWidth;
    std::vector<int32_t> in_order(count / kPageRows);
    std::iota(in_order.begin(), in_order.end(), 0);
    LatentCache cache{Allocate(count * kFormat.bytes()), Upload(in_order), kFormat, kPageRows};
    latent().StoreLatents(UploadRows(rows, kWidth), BatchOf(0, count), cache);
    cache.page_table = Upload(page_table);
    return cache;
  }
};

INSTANTIATE_TEST_SUITE_P(, CudaLatentTest, testing::Values(DevicesUnderTest().back()),
                         testing::PrintToStringParamName());

TEST_P(CudaLatentTest, LatentOperationsRefuseWhatTheyHaveNoKernelFor) {
  // A failure stays with its device, and the fixture still needs its own.
  const auto attend = [&](LatentRowFormat format) {
    const std::unique_ptr<Device> failing = GetParam().make(1);
    failing->latent().AttendToLatents({}, {}, {.recent = {.format = format}}, {});
    return failing->Synchronize();
  };
  const auto select = [&](int width, int heads, int count) {
    const std::unique_ptr<Device> failing = GetParam().make(1);
    const LatentCache keys{.format = {Encoding::kFloat8, width}};
    failing->latent().SelectEntries({{.width = heads * width}, {.width = heads}, keys, count}, {},
                                    nullptr);
    return failing->Synchronize();
  };
  EXPECT_TRUE(FailsWith(attend({Encoding::kFloat32, 8}), "FP8 KV cache, found float32"));
  EXPECT_TRUE(FailsWith(attend({Encoding::kBfloat16, 641}), "at most 640 channels"));
  EXPECT_TRUE(FailsWith(select(193, 1, 1), "at most 192 channels"));
  EXPECT_TRUE(FailsWith(select(1, 129, 1), "at most 128 heads"));
  EXPECT_TRUE(FailsWith(select(1, 1, 2049), "at most 2048 selected entries"));
}

// So many heads allow 16 splits, which at this length are longer than usual.
TEST_P(CudaLatentTest, LatentAttentionDoesNotDependOnTheScratch) {
  constexpr int kHeads = 97;
  constexpr int kLength = 66 * kPageRows;
  const std::vector<float> rows = RandomIntegers(5 * kPageRows * kWidth);
  std::vector<int32_t> page_table(kLength / kPageRows);
  std::vector<reference::Floats> keys;
  for (int32_t& page : page_table) {
    page = static_cast<int32_t>(random()() % 5);
    for (int row = 0; row < kPageRows; ++row) {
      keys.push_back(RowOf(rows, page * kPageRows + row, kWidth));
    }
  }
  const std::vector<float> queries = RandomIntegers(kHeads * kWidth);
  const LatentAttention attention{.recent = RepeatPages(rows, page_table),
                                  .sinks = Upload(std::vector<float>(kHeads, 12)),
                                  .value_width = kWidth};
  const auto run = [&](size_t scratch_bytes) {
    const Rows out = AllocateRows(1, kHeads * kWidth);
    cuda::AttendToLatents(gpu().stream(), MakeAttentionMemory(*this, scratch_bytes),
                          UploadRows(queries, out.width), BatchOf(kLength - 1, 1), attention,
                          cuda::kNoRowLimit, out);
    return Download(out);
  };
  const std::vector<float> spread = run(1 << 16);
  EXPECT_TRUE(HasSameBits(run(0), spread));
  for (const int head : {0, 57, kHeads - 1}) {
    EXPECT_TRUE(IsNear(
        RowOf(spread, head, kWidth),
        reference::Attend(RowOf(queries, head, kWidth), keys, keys, 1, kFormat.encoding, 12)));
  }
}

// Every split's partial result is the one value that its context holds, so the scratch shows whose
// splits had blocks of their own.
TEST_P(CudaLatentTest, TheLongestContextsAreSplitWhereverTheyStandInTheBatch) {
  constexpr int kShort = 40;
  constexpr int kLongPages = 20;  // five splits
  constexpr int kShortPages = 8;  // two
  constexpr int kSlots = 8;
  constexpr int kSlotWidth = kWidth + 2;
  std::vector<float> rows(size_t{2} * kPageRows * kWidth, 1);
  std::fill_n(rows.begin(), rows.size() / 2, 2);
  std::vector<int32_t> page_table(kLongPages + kShortPages, 1);
  std::fill_n(page_table.begin(), kLongPages, 0);
  const LatentAttention attention{.recent = RepeatPages(rows, page_table), .value_width = kWidth};

  for (const int place : {0, 17, kShort}) {
    std::vector<SequenceRows> sequences;
    std::vector<float> expected;
    for (int row = 0; row <= kShort; ++row) {
      sequences.push_back(row == place
                              ? SequenceRows{row, 1, kLongPages * kPageRows - 1, 0}
                              : SequenceRows{row, 1, kShortPages * kPageRows - 1, kLongPages});
      expected.insert(expected.end(), kWidth, row == place ? 2 : 1);
    }
    const auto memory = MakeAttentionMemory(*this, sizeof(float) * kSlots * kSlotWidth);
    const Rows out = AllocateRows(kShort + 1, kWidth);
    cuda::AttendToLatents(gpu().stream(), memory,
                          UploadRows(std::vector<float>(expected.size()), kWidth),
                          {Upload(sequences), kShort + 1}, attention, cuda::kNoRowLimit, out);
    EXPECT_EQ(Download(out), expected);

    const std::vector<float> slots = Download(Rows{memory.scratch.data, kSlots, kSlotWidth});
    const auto holding = [&](float value) { return std::ranges::count(slots, 256 * value); };
    EXPECT_EQ(holding(2), 5 * kWidth) << "the long context, at " << place;
    // Each slot also has the total of its weights.
    EXPECT_EQ(holding(1), 2 * kWidth + 7) << "one short context has the slots that are left";
  }
}

// All index scores tie but those of three pages.
TEST_P(CudaLatentTest, SelectEntriesNeedsNoScratchForAMillionTokens) {
  constexpr int kEntries = 262'144;
  constexpr int kCount = 4 * kPageRows;
  std::vector<float> keys(size_t{2} * kPageRows * kWidth, 1);
  std::fill_n(keys.begin(), keys.size() / 2, 0);
  std::vector<int32_t> page_table(kEntries / kPageRows);
  std::vector<int32_t> expected;
  for (const int page : {0, 70, 2001, 4000}) {
    page_table[page] = page > 0 ? 1 : 0;
    for (int row = 0; row < kPageRows; ++row) expected.push_back(page * kPageRows + row);
  }
  LatentCache cache = RepeatPages(keys, page_table);
  cache.tokens_per_row = 4;
  const auto expect_selection = [&](int rows, size_t scratch_bytes) {
    const Rows ones = UploadRows(std::vector<float>(size_t{kWidth} * rows, 1), kWidth);
    auto* out = Allocate<int32_t>(size_t{kCount} * rows);
    cuda::SelectEntries(gpu().stream(), ScratchOf(scratch_bytes), 132,
                        {ones, {ones.data, rows, 1}, cache, kCount},
                        BatchOf(4 * kEntries - rows, rows), out);
    EXPECT_EQ(Download(out, kCount), expected);
    EXPECT_EQ(Download(out + ptrdiff_t{kCount} * (rows - 1), kCount), expected);
  };
  expect_selection(IsEmulated() ? 1 : 16'384, 0);
  expect_selection(1, 1 << 20);
}

TEST_P(CudaLatentTest, ReadStreamsTakesItsRowsInSlicesIfTheScratchIsSmall) {
  constexpr int kRows = 5;
  constexpr int kOutputs = 2 + ReturnsWidth(2);
  const float* parameters = Upload(RandomFloats(kOutputs * 2 * kWidth));
  const HyperConnection connection{parameters, parameters, parameters, 2, 3, 1e-6F, 1e-6F};
  const Rows streams = UploadRows(RandomFloats(kRows * 2 * kWidth), 2 * kWidth);
  const auto run = [&](size_t rows_at_once) {
    const Rows returns = AllocateRows(kRows, ReturnsWidth(2));
    const Rows out = AllocateRows(kRows, kWidth);
    cuda::ReadStreams(gpu().stream(), ScratchOf(rows_at_once * (kOutputs + 1) * sizeof(float)),
                      streams, connection, returns, out);
    return std::pair(Download(returns), Download(out));
  };
  EXPECT_EQ(run(2), run(kRows));
}

TEST_P(CudaLatentTest, AReplayFollowsThePositionsOnTheDevice) {
  constexpr int kRows = 2;
  constexpr int kCount = 3;
  const auto make_cache = [&](int tokens_per_row) {
    LatentCache cache = RepeatPages(RandomFloats(2 * kPageRows * kWidth), {0, 1, 0, 1, 0, 1, 0, 1});
    cache.tokens_per_row = tokens_per_row;
    return cache;
  };
  const Rows in = UploadRows(RandomFloats(kRows * kWidth), kWidth);
  const Compressor compressor{
      .entries = make_cache(2), .position_bias = in.floats(), .norm = {in.floats()}};
  auto* selected = Allocate<int32_t>(size_t{kRows} * kCount);
  const LatentAttention attention{.recent = make_cache(1),
                                  .compressed = compressor.entries,
                                  .selected = selected,
                                  .selected_per_row = kCount,
                                  .value_width = kWidth};
  const EntrySearch search{in, {Upload<float>({1, 1}), kRows, 1}, compressor.entries, kCount};
  auto* sequence = Allocate<SequenceRows>(1);
  const auto run = [&](Rows out) {
    const SequenceBatch batch{sequence, 1};
    latent().StoreLatents(in, batch, attention.recent);
    latent().Compress(in, in, batch, compressor);
    latent().SelectEntries(search, batch, selected);
    latent().AttendToLatents(in, batch, attention, out);
    return absl::OkStatus();
  };
  const Rows replayed = AllocateRows(kRows, kWidth);
  const Rows eager = AllocateRows(kRows, kWidth);
  const auto graph = gpu().Capture([&] { return run(replayed); });
  ASSERT_TRUE(IsOk(graph));
  for (const SequenceRows step : {SequenceRows{0, 2, 2}, {0, 2, 400}, {0, 1, 30}}) {
    gpu().Upload(std::as_bytes(std::span(&step, 1)), reinterpret_cast<std::byte*>(sequence));
    (*graph)->Replay();
    ASSERT_TRUE(IsOk(run(eager)));
    EXPECT_EQ(Download(replayed), Download(eager)) << step.first_position;
  }
}

}  // namespace
}  // namespace conclave::kernels
