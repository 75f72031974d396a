// What the CUDA device adds to Device: its memory, transfers, failures, graphs and watchdog.
#include "kernels/cuda/cuda_device.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "kernels/cuda/exchange/exchange_check.h"
#include "kernels/self_check/self_check.h"
#include "tests/kernels/device_fixture.h"

namespace conclave::kernels {
namespace {

constexpr size_t kMiB = 1 << 20;

class CudaDeviceTest : public DeviceTest {
 protected:
  CudaDevice& gpu() { return static_cast<CudaDevice&>(device()); }
  uint64_t FreeBytes() { return gpu().memory().value().free_bytes; }

  DeviceMemory AllocateExactly(size_t bytes) {
    return gpu().Allocate(bytes, Device::Usage::kFilledAtOnce).value();
  }

  template <typename Value>
  void Overwrite(const std::vector<Value>& values, Value* to) {
    gpu().Upload(std::as_bytes(std::span(values)), reinterpret_cast<std::byte*>(to));
  }

  // Stands in for a dead peer. Emulated work does not start until the host has looked once.
  void QueueLongWork() {
    const size_t bytes = gpu().description().starts_with("Emulated") ? 1 : 1024 * kMiB;
    busy_memory_ = AllocateExactly(bytes);
    for (int round = 0; round < 500; ++round) {
      ASSERT_EQ(cudaMemsetAsync(busy_memory_.get(), 0, bytes, gpu().stream()), cudaSuccess);
    }
  }

 private:
  DeviceMemory busy_memory_;
};

INSTANTIATE_TEST_SUITE_P(, CudaDeviceTest, testing::Values(DevicesUnderTest().back()),
                         testing::PrintToStringParamName());

TEST(CudaDevices, AMissingOneIsAnErrorThatSaysWhy) {
  const absl::StatusOr<int> count = CountCudaDevices();
  EXPECT_TRUE(FailsWith(MakeCudaDevice({.ordinal = count.value_or(0)}),
                        count.ok() ? "there is no GPU" : Message(count.status())));
}

TEST_P(CudaDeviceTest, PassesTheSelfCheckOfTheExchange) {
  EXPECT_TRUE(IsOk(cuda::CheckExchangeKernels(gpu())));
}

TEST_P(CudaDeviceTest, PassesTheSelfCheckAtRealGeometries) {
  EXPECT_TRUE(
      IsOk(CompareWithCpu(gpu(), {{Encoding::kBfloat16}, Encoding::kBfloat16, {{32, 4, 128}}})));
  const SelfCheckShapes others{
      {Encoding::kFloat16, Encoding::kFloat32}, Encoding::kFloat16, {{16, 8, 64, 1024}}};
  EXPECT_TRUE(IsOk(CompareWithCpu(*MakeCudaDevice({.deterministic = true}).value(), others)));
}

TEST_P(CudaDeviceTest, PassesTheSelfCheckOfQuantizedWeights) {
  EXPECT_TRUE(IsOk(CompareWithCpu(
      gpu(), {{Encoding::kFloat8, Encoding::kInt8, Encoding::kInt4, Encoding::kTable4}})));
}

TEST_P(CudaDeviceTest, PassesTheSelfCheckOfAnFp8Cache) {
  EXPECT_TRUE(IsOk(CompareWithCpu(gpu(), {{}, Encoding::kFloat8, {{8, 2, 128}, {2, 1, 16, 64}}})));
}

TEST_P(CudaDeviceTest, PassesTheSelfCheckOfLatentAttention) {
  constexpr LatentGeometry kV3{128, 576, 64, 512};
  constexpr LatentGeometry kV4{64, 512, 64, 512, 128, true, 4, 2, 64, 128, 512};
  constexpr LatentGeometry kHeavilyCompressed{4, 32, 8, 32, 16, true, 128};
  EXPECT_TRUE(IsOk(CompareWithCpu(gpu(), {.latent_attention = {kV3, kHeavilyCompressed}})));
  EXPECT_TRUE(IsOk(CompareWithCpu(
      gpu(), {.cache_encoding = Encoding::kFloat8, .latent_attention = {kV4}, .streams = 4})));
}

TEST_P(CudaDeviceTest, PassesTheSelfCheckOfSparseAttention) {
  constexpr LatentGeometry kGlm5{64, 576, 64, 512, 0, false, 0, 1, 32, 128, 2048, /*pool=*/1};
  constexpr LatentGeometry kGlm53{64, 512, 0, 512, 0, false, 4, 1, 32, 128, 512, /*pool=*/4};
  constexpr LatentGeometry kV41{
      64, 512, 64, 512, 128, true, 1, 1, 32, 128, 512, 0, /*candidate_rows=*/8, true};
  constexpr LatentGeometry kDspark{.heads = 64,
                                   .width = 512,
                                   .rotary_size = 64,
                                   .value_width = 512,
                                   .window = 128,
                                   .has_sinks = true,
                                   .is_microscaled = true,
                                   .has_own_rows = true};
  EXPECT_TRUE(IsOk(CompareWithCpu(gpu(), {.cache_encoding = Encoding::kFloat8,
                                          .latent_attention = {kGlm5, kGlm53, kV41, kDspark}})));
}

TEST_P(CudaDeviceTest, PassesTheSelfCheckOfSinksAndWideHeads) {
  constexpr AttentionGeometry kGptOss{64, 8, 64, 128, /*has_sinks=*/true};
  constexpr LatentGeometry kGemma4{8, 640, 128, 512};
  EXPECT_TRUE(IsOk(CompareWithCpu(gpu(), {.attention = {kGptOss}, .latent_attention = {kGemma4}})));
}

TEST_P(CudaDeviceTest, PassesTheSelfCheckOfRecurrentOperationsAndGates) {
  constexpr DeltaGeometry kGatedDeltaNet{3, 128, 128};
  constexpr DeltaGeometry kKda{1, 128, 128, true, -5};
  constexpr MatrixFormat kEngram{Encoding::kFloat8, 300, 256, {1, 32, ScaleType::kExponent}};
  EXPECT_TRUE(
      IsOk(CompareWithCpu(gpu(), {.delta_rules = {kGatedDeltaNet, kKda},
                                  .ngram_tables = {kEngram, {Encoding::kBfloat16, 300, 160}},
                                  .has_gates = true})));
}

TEST_P(CudaDeviceTest, ExpertSizedAndTinyAllocationsWasteLittle) {
  const uint64_t before = FreeBytes();
  std::vector<DeviceMemory> memory;
  size_t wanted = 0;
  // One cudaMalloc each would waste three quarters as much again.
  for (int expert = 0; expert < 50; ++expert) {
    memory.push_back(AllocateExactly(9 * kMiB / 4));
    for (int tiny = 0; tiny < 400; ++tiny) memory.push_back(AllocateExactly(256));
    wanted += 9 * kMiB / 4 + size_t{400} * 256;
  }
  EXPECT_LT(before - FreeBytes(), wanted + wanted / 3);
  memory.clear();
  EXPECT_TRUE(IsOk(gpu().Synchronize()));
  EXPECT_GE(FreeBytes(), before);
}

TEST_P(CudaDeviceTest, LiveAllocationsNeverOverlap) {
  std::map<std::byte*, std::pair<size_t, DeviceMemory>> live;
  for (int round = 0; round < 3000; ++round) {
    if (live.size() > 100) live.erase(std::next(live.begin(), random()() % live.size()));
    const size_t bytes = 1 + random()() % (round % 10 == 0 ? 3 * kMiB : 5000);
    DeviceMemory memory = AllocateExactly(bytes);
    std::byte* start = memory.get();
    ASSERT_EQ(reinterpret_cast<uintptr_t>(start) % kDeviceAlignment, 0);
    const auto after = live.lower_bound(start);
    ASSERT_TRUE(after == live.end() || start + bytes <= after->first);
    ASSERT_TRUE(after == live.begin() ||
                std::prev(after)->first + std::prev(after)->second.first <= start);
    live.emplace(start, std::pair(bytes, std::move(memory)));
  }
}

TEST_P(CudaDeviceTest, AFailedAllocationSaysHowMuchWasWantedAndHarmsNothing) {
  const size_t bytes = gpu().memory().value().total_bytes + 1;
  EXPECT_TRUE(FailsWith(gpu().Allocate(bytes, Device::Usage::kGrowing),
                        "cannot allocate " + std::to_string(bytes) + " bytes"));
  EXPECT_EQ(Download(Upload<int32_t>({7}), 1), std::vector{7});
}

TEST_P(CudaDeviceTest, TransfersMayExceedThePinnedBuffers) {
  std::vector<uint64_t> values(41 * kMiB / sizeof(uint64_t) + 3);
  std::iota(values.begin(), values.end(), 0);
  const DeviceMemory memory = AllocateExactly(values.size() * sizeof(uint64_t));
  auto* copy = reinterpret_cast<uint64_t*>(memory.get());
  Overwrite(values, copy);
  EXPECT_TRUE(Download(copy, values.size()) == values);
}

TEST_P(CudaDeviceTest, AFenceHandsOverTheDownloadsBeforeItAndNoOthers) {
  // Two are always pending, so they go round the pinned buffer.
  constexpr size_t kCount = 3 * kMiB / 2 / sizeof(int32_t) + 1;
  int32_t* values = Upload(std::vector<int32_t>(kCount));
  std::vector<std::vector<int32_t>> arrived(7, std::vector<int32_t>(kCount, -1));
  Device::Fence previous = 0;
  for (int turn = 0; turn < std::ssize(arrived); ++turn) {
    Overwrite(std::vector<int32_t>(kCount, turn), values);
    gpu().Download(reinterpret_cast<const std::byte*>(values),
                   std::as_writable_bytes(std::span(arrived[turn])));
    const Device::Fence fence = std::exchange(previous, gpu().PlaceFence());
    if (turn == 0) continue;
    ASSERT_TRUE(IsOk(gpu().Await(fence)));
    EXPECT_TRUE(arrived[turn - 1] == std::vector<int32_t>(kCount, turn - 1));
    EXPECT_EQ(arrived[turn].front(), -1);
  }
  ASSERT_TRUE(IsOk(gpu().Synchronize()));
  EXPECT_TRUE(arrived.back() == std::vector<int32_t>(kCount, 6));
}

TEST_P(CudaDeviceTest, APaddedWeightMayStraddlePinnedBuffers) {
  // Rows of 4,100 bytes are padded to 4,352, and a buffer ends inside row 963.
  std::vector<float> values(size_t{1000} * 1025);
  std::iota(values.begin(), values.end(), 0.0F);
  const HostMatrix table = reference::Encode({Encoding::kFloat32, 1000, 1025}, values);
  const DeviceMemory memory = AllocateExactly(gpu().PackedBytes(table.format));
  const Matrix packed = gpu().PackMatrix(table, memory.get());
  std::vector<int32_t> tokens(10);
  std::iota(tokens.begin(), tokens.end(), 958);
  const Rows out = AllocateRows(10, 1025);
  gpu().Embed(packed, Upload(tokens), 1, out);
  EXPECT_TRUE(HasSameBits(Download(out), std::span(values).subspan(size_t{958} * 1025, 10'250)));
}

TEST_P(CudaDeviceTest, TheFirstFailureStaysAndNamesItsOperation) {
  const std::unique_ptr<CudaDevice> other = MakeCudaDevice({.deterministic = true}).value();
  const Rows rows = AllocateRows(1, 8);
  const PagedCache refused{
      .encoding = Encoding::kFloat32, .page_tokens = 16, .kv_heads = 1, .head_size = 8};
  other->Attend(rows, {}, refused, {}, rows);
  // It would fault if it ran.
  other->GatherRows(rows, nullptr, rows);
  EXPECT_TRUE(FailsWith(other->Synchronize(), "Attend: "));
  EXPECT_TRUE(FailsWith(other->Synchronize(), "Attend: "));
}

TEST_P(CudaDeviceTest, AReplayFollowsTheCountsOnTheDevice) {
  constexpr int kExperts = 3;
  const MatrixFormat format{Encoding::kBfloat16, 24, 24};
  std::vector<GatedMatrix> firsts;
  std::vector<Matrix> seconds;
  for (int expert = 0; expert < kExperts; ++expert) {
    firsts.push_back({Pack(RandomMatrix(format)), Pack(RandomMatrix(format))});
    seconds.push_back(Pack(RandomMatrix(format)));
  }
  const GatedMatrix* first_table = Upload(firsts);
  const Matrix* second_table = Upload(seconds);
  // One size for each of the multiply's kernels.
  for (const int rows : {20, 70}) {
    const Rows in = UploadRows(RandomFloats(rows * 24), 24);
    const Rows hidden = AllocateRows(rows, 24);
    auto* experts = Allocate<int32_t>(rows);
    const ExpertGroups groups{kExperts, Allocate<int32_t>(kExperts + 1), Allocate<int32_t>(rows),
                              Allocate<int32_t>(rows)};
    const auto run = [&](Rows out) {
      gpu().GroupByExpert(experts, rows, 1, groups);
      gpu().ProjectGatedGroups(in, first_table, groups, hidden);
      gpu().ProjectGroups(hidden, second_table, groups, out);
      return absl::OkStatus();
    };
    const Rows replayed = AllocateRows(rows, 24);
    const Rows eager = AllocateRows(rows, 24);
    const auto graph = gpu().Capture([&] { return run(replayed); });
    ASSERT_TRUE(IsOk(graph));
    EXPECT_TRUE(HasSameBits(Download(replayed), Download(eager))) << "capturing ran the work";

    for (const int busy_experts : {1, 3, 2}) {
      std::vector<int32_t> choices(rows);
      for (int32_t& choice : choices) choice = kExperts - 1 - random()() % busy_experts;
      if (busy_experts == 3) choices[5] = kElsewhere;
      Overwrite(choices, experts);
      (*graph)->Replay();
      ASSERT_TRUE(IsOk(run(eager)));
      EXPECT_TRUE(HasSameBits(Download(replayed), Download(eager)));
    }
  }
}

TEST_P(CudaDeviceTest, ALargeDenseMultiplyCanBeCaptured) {
  const Rows in = UploadRows(RandomFloats(129 * 256), 256);
  const GatedMatrix weight{Pack(RandomMatrix({Encoding::kBfloat16, 128, 256})),
                           Pack(RandomMatrix({Encoding::kBfloat16, 128, 256}))};
  const Rows replayed = AllocateRows(129, 128);
  const Rows eager = AllocateRows(129, 128);
  const auto graph = gpu().Capture([&] {
    gpu().ProjectGated(in, weight, replayed);
    return absl::OkStatus();
  });
  ASSERT_TRUE(IsOk(graph));
  (*graph)->Replay();
  gpu().ProjectGated(in, weight, eager);
  EXPECT_TRUE(HasSameBits(Download(replayed), Download(eager)));
}

TEST_P(CudaDeviceTest, AFailedCaptureLeavesTheDeviceUsable) {
  int32_t* value = Upload<int32_t>({1});
  EXPECT_TRUE(
      FailsWith(gpu().Capture([] { return Internal("no graph today"); }), "no graph today"));
  EXPECT_TRUE(FailsWith(gpu().Capture([&] {
    Overwrite({2}, value);
    return absl::OkStatus();
  }),
                        "Upload: not allowed"));
  EXPECT_TRUE(
      FailsWith(gpu().Capture([&] { return gpu().Synchronize(); }), "Synchronize: not allowed"));
  EXPECT_EQ(Download(value, 1), std::vector{1});
}

TEST_P(CudaDeviceTest, TheWatchdogEndsAWaitAndItsErrorDoesNotStay) {
  const int32_t* value = Upload<int32_t>({1});
  gpu().SetWatchdog([] { return Unavailable("rank 1 is dead"); });
  QueueLongWork();
  int32_t abandoned = 0;
  gpu().Download(reinterpret_cast<const std::byte*>(value),
                 std::as_writable_bytes(std::span(&abandoned, 1)));
  EXPECT_TRUE(FailsWith(gpu().Synchronize(), "rank 1 is dead"));

  gpu().SetWatchdog(nullptr);
  EXPECT_EQ(Download(value, 1), std::vector{1});
  EXPECT_EQ(abandoned, 0) << "the caller may have freed it";
}

TEST_P(CudaDeviceTest, NothingRunsOnAnUploadThatTheWatchdogCutShort) {
  const Rows rows = UploadRows({1, 2}, 1);
  const int32_t* second = Upload<int32_t>({1});
  const std::vector<std::byte> bytes(64 * kMiB);
  const DeviceMemory memory = AllocateExactly(bytes.size());
  gpu().SetWatchdog([] { return Unavailable("rank 1 is dead"); });
  QueueLongWork();
  gpu().Upload(bytes, memory.get());
  gpu().SetWatchdog(nullptr);
  gpu().GatherRows(rows, second, rows.slice(0, 1));
  EXPECT_TRUE(FailsWith(gpu().Synchronize(), "rank 1 is dead"));
  EXPECT_EQ(Download(rows), (std::vector<float>{1, 2}));
}

}  // namespace
}  // namespace conclave::kernels
