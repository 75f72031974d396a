// Bfloat16 activations. The other tests hold the float32 results to a reference, and these must be
// the same, rounded once.
#include <functional>
#include <numeric>

#include "tests/kernels/latent_fixture.h"

namespace conclave::kernels {
namespace {

constexpr int kRows = 3;

class CudaActivationsTest : public LatentTest {
 protected:
  static std::vector<float> Rounded(std::vector<float> values) {
    for (float& value : values) value = reference::RoundTo(Encoding::kBfloat16, value);
    return values;
  }

  // The same values in both runs.
  Rows RandomRows(int count, int width) {
    return UploadRows(Rounded(RandomFloats(count * width)), width, type_);
  }

  void ExpectRoundedOnce(const std::function<Rows()>& run) {
    const auto run_in = [&](Encoding type) {
      type_ = type;
      random().seed(1);
      return Download(run());
    };
    EXPECT_TRUE(HasSameBits(run_in(Encoding::kBfloat16), Rounded(run_in(Encoding::kFloat32))));
  }

  // A spread row, rows that one block takes through two splits, and padding.
  static constexpr int kContext = 300;
  static constexpr int kManyRows = 65;
  static constexpr int kStepRows = 1 + kManyRows + 1;
  SequenceBatch Context() { return {Upload<SequenceRows>({{0, kContext}}), 1}; }
  SequenceBatch Step() {
    return {Upload<SequenceRows>({{0, 1, kContext - 1}, {1, kManyRows, kContext - kManyRows}}), 2};
  }
  const int32_t* PagesInOrder() {
    std::vector<int32_t> pages(kContext);
    std::iota(pages.begin(), pages.end(), 0);
    return Upload(pages);
  }

 private:
  Encoding type_ = Encoding::kFloat32;
};

INSTANTIATE_TEST_SUITE_P(, CudaActivationsTest, testing::Values(DevicesUnderTest().front()),
                         testing::PrintToStringParamName());

TEST_P(CudaActivationsTest, Copies) {
  ExpectRoundedOnce([&] {
    const Rows out = RandomRows(kRows, 301);
    device().GatherRows(RandomRows(5, 301), Upload<int32_t>({4, 0, 4}), out);
    latent().CopyRuns(HeadsOf(RandomRows(kRows, 21), 7, 1), {kRows, 3, 5}, HeadsOf(out, 100, 3));
    return out;
  });
}

TEST_P(CudaActivationsTest, Norms) {
  for (const auto operation : {&Device::RmsNorm, &Device::AddRmsNorm}) {
    ExpectRoundedOnce([&] {
      const Rows in = RandomRows(kRows, 1101);
      const Rows out = RandomRows(kRows, in.width);
      (device().*operation)(in, {Upload(RandomFloats(in.width)), 1e-6F}, out);
      return out;
    });
  }
}

TEST_P(CudaActivationsTest, Rotations) {
  constexpr int kHeadSize = 70;
  for (const bool is_tail : {false, true}) {
    ExpectRoundedOnce([&] {
      const Rows heads = RandomRows(kRows, 2 * kHeadSize);
      const Norm norm{Upload(RandomFloats(kHeadSize)), 1e-6F};
      const Rows factors = UploadRows(RandomFloats(kRows * 22), 22);
      is_tail ? latent().NormAndRotateTail(heads, {kHeadSize, 60, norm}, factors)
              : device().NormAndRotate(heads, kHeadSize, norm, factors, RotaryPairing::kHalves);
      return heads;
    });
  }
}

TEST_P(CudaActivationsTest, CombineExperts) {
  ExpectRoundedOnce([&] {
    const Rows outputs = RandomRows(4, 77);
    const Rows out = RandomRows(2, outputs.width);
    device().CombineExperts(outputs, Upload<int32_t>({3, 0, kElsewhere, 1}),
                            {.weights = Upload(RandomFloats(4)), .per_row = 2}, 0.5F, out);
    return out;
  });
}

TEST_P(CudaActivationsTest, Attention) {
  constexpr int kHeadSize = 14;
  for (const Encoding encoding : {Encoding::kBfloat16, Encoding::kFloat8}) {
    ExpectRoundedOnce([&] {
      const PagedCache cache{Allocate(2 * kContext * GroupedRowBytes(encoding, 1, kHeadSize)),
                             PagesInOrder(),
                             encoding,
                             16,
                             1,
                             kHeadSize};
      const Rows keys = RandomRows(kContext, kHeadSize);
      device().StoreKeysAndValues(keys, RandomRows(kContext, kHeadSize), Context(), cache);
      const Rows queries = RandomRows(kStepRows, 2 * kHeadSize);
      const Rows out = RandomRows(kStepRows, queries.width);
      device().Attend(queries, Step(), cache, {}, out);
      return out;
    });
  }
}

TEST_P(CudaActivationsTest, LatentAttentionOverSelectedEntries) {
  constexpr int kWidth = 15;
  constexpr int kSelected = 3;
  for (const Encoding encoding : {Encoding::kBfloat16, Encoding::kFloat8}) {
    ExpectRoundedOnce([&] {
      const LatentRowFormat format{encoding, kWidth, 4};
      const LatentCache cache{Allocate(kContext * format.bytes()), PagesInOrder(), format, 1};
      latent().StoreLatents(RandomRows(kContext, kWidth), Context(), cache);
      const Rows queries = RandomRows(kStepRows, kWidth);
      auto* selected = Allocate<int32_t>(size_t{kStepRows} * kSelected);
      const Rows weights = UploadRows(std::vector<float>(kStepRows, 1), 1);
      latent().SelectEntries({queries, weights, cache, kSelected}, Step(), selected);
      const Rows out = RandomRows(kStepRows, 11);
      latent().AttendToLatents(queries, Step(),
                               {.recent = cache,
                                .compressed = cache,
                                .selected = selected,
                                .selected_per_row = kSelected,
                                .value_width = out.width},
                               out);
      return out;
    });
  }
}

}  // namespace
}  // namespace conclave::kernels
