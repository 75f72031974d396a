// Operations that share a kernel give the bits that they give apart.
#include <functional>

#include "kernels/cuda/cuda_device.h"
#include "tests/kernels/latent_fixture.h"

namespace conclave::kernels {
namespace {

constexpr int kHidden = 1100;  // over a thousand, which a norm sums in shares
constexpr int kHeadSize = 18;
constexpr int kExperts = 40;
constexpr int kPerRow = 3;

class CudaFusionTest : public LatentTest {
 protected:
  CudaDevice& gpu() { return static_cast<CudaDevice&>(device()); }
  Rows RandomRows(int count, int width, Encoding type = Encoding::kBfloat16) {
    return UploadRows(RandomFloats(count * width), width, type);
  }
  Norm RandomNorm(int width) { return {Upload(RandomFloats(width)), 1e-6F}; }
  Projection RandomProjection(int inputs, Rows out) {
    return {.weight = Pack(RandomMatrix({Encoding::kBfloat16, out.width, inputs})), .out = out};
  }

  // Comes between two operations, and keeps them apart in one of the two runs.
  void Border() {
    if (!fuses_) gpu().stream();
  }
  bool fuses() const { return fuses_; }

  void Observe(const void* data, size_t bytes) {
    const std::vector<std::byte> found = Download(static_cast<const std::byte*>(data), bytes);
    observed_.insert(observed_.end(), found.begin(), found.end());
  }
  void Observe(Rows rows) {
    Observe(rows.data, BytesPerValue(rows.type) * rows.count * rows.width);
  }

  // With three rows a multiply has no epilogue.
  void ExpectSameBitsFused(const std::function<void(int rows)>& run) {
    for (const int rows : {1, 2, 3}) {
      const auto observe = [&](bool fuses) {
        fuses_ = fuses;
        random().seed(rows);
        run(rows);
        return std::exchange(observed_, {});
      };
      const std::vector<std::byte> apart = observe(false);
      EXPECT_FALSE(apart.empty());
      EXPECT_TRUE(observe(true) == apart) << rows << " rows";
    }
  }

  // The last row is padding, unless it is the only one.
  SequenceBatch Batch(int rows) {
    return {Upload<SequenceRows>({{0, std::max(rows - 1, 1), 5}}), 1};
  }

 private:
  bool fuses_ = false;
  std::vector<std::byte> observed_;
};

INSTANTIATE_TEST_SUITE_P(, CudaFusionTest, testing::Values(DevicesUnderTest().front()),
                         testing::PrintToStringParamName());

TEST_P(CudaFusionTest, AMultiplyAndANorm) {
  for (const auto operation : {&Device::RmsNorm, &Device::AddRmsNorm}) {
    ExpectSameBitsFused([&](int rows) {
      const Rows in = RandomRows(rows, 24);
      const Rows residual = RandomRows(rows, kHidden, Encoding::kFloat32);
      const Rows normed = RandomRows(rows, kHidden);
      const Norm norm = RandomNorm(kHidden);
      Projection projection = RandomProjection(in.width, residual);
      projection.accumulate = true;
      gpu().Project(in, {&projection, 1});
      Border();
      (gpu().*operation)(residual, norm, normed);
      Observe(normed);
    });
  }
}

TEST_P(CudaFusionTest, AMultiplyAndItsHeads) {
  for (const Encoding encoding : {Encoding::kBfloat16, Encoding::kFloat16, Encoding::kFloat8}) {
    ExpectSameBitsFused([&](int rows) {
      const Rows in = RandomRows(rows, 520);
      const GqaInputs heads{
          RandomRows(rows, 4 * kHeadSize), RandomNorm(kHeadSize),
          RandomRows(rows, 2 * kHeadSize), RandomNorm(kHeadSize),
          RandomRows(rows, 2 * kHeadSize), RandomRows(rows, 8, Encoding::kFloat32)};
      const size_t page_bytes = 16 * GroupedRowBytes(encoding, 2, kHeadSize);
      const PagedCache cache{
          Allocate(page_bytes), Upload<int32_t>({0}), encoding, 16, 2, kHeadSize};
      const SequenceBatch batch = Batch(rows);
      gpu().Project(in, std::array{RandomProjection(in.width, heads.queries),
                                   RandomProjection(in.width, heads.keys),
                                   RandomProjection(in.width, heads.values)});
      Border();
      fuses() ? gpu().RotateAndStore(heads, batch, cache)
              : gpu().Device::RotateAndStore(heads, batch, cache);
      Observe(heads.queries);
      Observe(cache.pages, page_bytes);
    });
  }
}

TEST_P(CudaFusionTest, AMultiplyItsRoutingAndTheirGroups) {
  ExpectSameBitsFused([&](int rows) {
    const size_t assignments = static_cast<size_t>(rows) * kPerRow;
    const Rows in = RandomRows(rows, 24);
    const Rows logits = AllocateRows(rows, kExperts);
    // Of two rows one is padding, and of three two choose the same experts.
    const Routing routing{Allocate<int32_t>(assignments), Allocate<float>(assignments), kPerRow,
                          Upload<int32_t>({std::max(rows - 1, 1)})};
    const ExpertGroups groups{kExperts, Allocate<int32_t>(kExperts + 1),
                              Allocate<int32_t>(assignments), Allocate<int32_t>(assignments)};
    const Projection router = RandomProjection(in.width, logits);
    gpu().Project(in, {&router, 1});
    Border();
    gpu().Route(logits, {}, nullptr, routing);
    Border();
    gpu().GroupByExpert(routing.experts, rows, kPerRow, groups);
    Observe(routing.weights, sizeof(float) * assignments);
    Observe(groups.offsets, sizeof(int32_t) * (kExperts + 1));
    Observe(groups.source_rows, sizeof(int32_t) * assignments);
    Observe(groups.slots, sizeof(int32_t) * assignments);
  });
}

TEST_P(CudaFusionTest, CombiningAndANormThatMayOverwriteTheOutputs) {
  for (const bool overwrites : {false, true}) {
    ExpectSameBitsFused([&](int rows) {
      // Every row reads what would be the first normed one.
      const int32_t* slots = Upload(std::vector<int32_t>(rows));
      const Routing routing{.weights = Upload(RandomFloats(rows)), .per_row = 1};
      const Rows outputs = RandomRows(rows, kHidden);
      const Rows residual = RandomRows(rows, kHidden, Encoding::kFloat32);
      const Rows normed = overwrites ? outputs : RandomRows(rows, kHidden);
      const Norm norm = RandomNorm(kHidden);
      gpu().CombineExperts(outputs, slots, routing, 1, residual);
      Border();
      gpu().EndLayer();
      gpu().RmsNorm(residual, norm, normed);
      Observe(residual);
      Observe(normed);
    });
  }
}

TEST_P(CudaFusionTest, LatentsAndTheirQueries) {
  constexpr int kWidth = 40;
  constexpr int kRotary = 8;
  for (const bool copies_tails : {false, true}) {
    ExpectSameBitsFused([&](int rows) {
      const LatentRowFormat format{Encoding::kFloat8, kWidth, kRotary};
      const LatentCache cache{Allocate(16 * format.bytes()), Upload<int32_t>({0}), format, 16};
      const LatentInputs in{RandomRows(rows, kWidth),
                            {kWidth, kWidth - kRotary, RandomNorm(kWidth)},
                            RandomRows(rows, 3 * kWidth),
                            {kWidth, copies_tails ? 0 : kWidth},
                            copies_tails ? HeadsOf(RandomRows(rows, 3 * 11), 11, 3) : Runs{},
                            RandomRows(rows, kRotary, Encoding::kFloat32)};
      fuses() ? latent().RotateAndStoreLatents(in, Batch(rows), cache)
              : latent().LatentOperations::RotateAndStoreLatents(in, Batch(rows), cache);
      Observe(in.queries);
      Observe(cache.pages, 16 * format.bytes());
    });
  }
}

TEST_P(CudaFusionTest, WorkThatIsHeldStaysOnItsSideOfACapture) {
  const Rows in = UploadRows({1}, 1);
  const Rows out = UploadRows({0}, 1);
  const Routing routing{.weights = in.floats(), .per_row = 1};
  const int32_t* slots = Upload<int32_t>({0});
  gpu().CombineExperts(in, slots, routing, 1, out);
  const auto graph = gpu().Capture([&] {
    gpu().CombineExperts(in, slots, routing, 10, out);
    return absl::OkStatus();
  });
  ASSERT_TRUE(IsOk(graph));
  EXPECT_EQ(Download(out), std::vector<float>{1});
  (*graph)->Replay();
  (*graph)->Replay();
  EXPECT_EQ(Download(out), std::vector<float>{21});
}

}  // namespace
}  // namespace conclave::kernels
