// What only the CUDA device does: refuse some caches, and make do with a fixed scratch.
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/sampling/sampling.h"
#include "tests/kernels/attender.h"
#include "tests/kernels/attention_memory.h"
#include "tests/kernels/device_fixture.h"
#include "tests/status_expectations.h"

namespace conclave::kernels {
namespace {

cudaStream_t StreamOf(Device& device) { return static_cast<CudaDevice&>(device).stream(); }

TEST_P(DeviceTest, AttentionRefusesWhatItHasNoKernelFor) {
  const auto attend = [&](Encoding encoding, int head_size) {
    const Rows rows = AllocateRows(1, head_size);
    const SequenceBatch batch{Upload<SequenceRows>({{.row_count = 1}}), 1};
    const PagedCache cache{
        Allocate(size_t{128} * head_size), Upload<int32_t>({0}), encoding, 16, 1, head_size};
    const Rows out = AllocateRows(1, head_size);
    EXPECT_TRUE(IsOk(device().Synchronize()));
    // A failure stays with its device, and the fixture still needs its own.
    const std::unique_ptr<Device> failing = GetParam().make(1);
    failing->StoreKeysAndValues(rows, rows, batch, cache);
    failing->Attend(rows, batch, cache, {}, out);
    return failing->Synchronize();
  };
  EXPECT_TRUE(FailsWith(attend(Encoding::kFloat32, 64), "float16 KV cache, found float32"));
  EXPECT_TRUE(FailsWith(attend(Encoding::kBfloat16, 258), "at most 256, found 258"));
  EXPECT_TRUE(FailsWith(attend(Encoding::kFloat16, 7), "even head size"));
}

TEST_P(DeviceTest, AttentionDoesNotDependOnTheScratch) {
  Attender attender(*this, {.heads = 6, .kv_heads = 1, .head_size = 14});
  const std::vector sequences{attender.RandomSequence(1100), attender.RandomSequence(300),
                              attender.RandomSequence(600)};
  const Schedule schedule{.chunks = {1, 3}, .last_rows = 4};
  const auto expected = attender.Run(sequences, schedule);
  // A row's partial result for one split takes 384 bytes.
  for (const size_t bytes : {0, 4 * 384, 11 * 384}) {
    const cuda::AttentionMemory memory = MakeAttentionMemory(*this, bytes);
    attender.AttendWith([&](Rows queries, SequenceBatch batch, const PagedCache& cache,
                            AttentionParams params, Rows out) {
      EXPECT_TRUE(IsOk(cuda::Attend(StreamOf(device()), memory, queries, batch, cache, params,
                                    /*taken=*/{}, out)));
    });
    const auto outputs = attender.Run(sequences, schedule);
    for (size_t index = 0; index < sequences.size(); ++index) {
      EXPECT_TRUE(HasSameBits(outputs[index], expected[index])) << bytes << " bytes";
    }
  }
}

TEST_P(DeviceTest, SamplingDoesNotDependOnTheScratch) {
  constexpr int kRows = 5;
  constexpr int kVocabulary = 301;
  constexpr int kTop = 2;
  constexpr size_t kScores = size_t{kRows} * (1 + kTop);
  const Rows logits = UploadRows(RandomFloats(kRows * kVocabulary), kVocabulary);
  uint32_t* tallies = Upload(std::vector(kVocabulary, kTallyInPrompt));
  std::vector<SamplingRow> settings;
  for (int row = 0; row < kRows; ++row) {
    settings.push_back({.position = row,
                        .temperature = 1,
                        .top_k = 9 + row,
                        .edits = {.tallies = row % 2 == 0 ? nullptr : tallies, .repetition = 2}});
  }
  const auto run = [&](size_t rows_at_once) {
    const size_t bytes = rows_at_once * (kVocabulary + 20) * sizeof(float);
    const cuda::Scratch scratch{Allocate(bytes), bytes};
    auto* tokens = Allocate<int32_t>(kRows);
    auto* scores = Allocate<TokenScore>(kScores);
    cuda::Sample(StreamOf(device()), scratch, logits, Upload(settings), nullptr, tokens);
    cuda::Score(StreamOf(device()), scratch, logits, tokens, kTop, scores);
    std::vector<std::tuple<int, int, float>> results;
    for (const auto& [token, rank, logprob] : Download(scores, kScores)) {
      results.emplace_back(token, rank, logprob);
    }
    return results;
  };
  EXPECT_EQ(run(2), run(kRows));
}

}  // namespace
}  // namespace conclave::kernels
