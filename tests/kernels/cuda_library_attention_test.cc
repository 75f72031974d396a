// Steps of which FlashInfer takes some or all of the rows.
#include <cstdlib>

#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/trial/attention_jobs.h"
#include "tests/kernels/device_fixture.h"

namespace conclave::kernels {
namespace {

using self_check::Probe;
using Parts = std::vector<cuda::ChunkedStep::Part>;

class LibraryAttentionTest : public testing::Test {
 protected:
  void SetUp() override {
    // A real card ignores this.
    setenv("CONCLAVE_CUDA_HOST_CAPABILITY", "90", 1);
    if (const auto count = CountCudaDevices(); !count.ok())
      GTEST_SKIP() << count.status().message();
    gpu_ = MakeCudaDevice({.libraries = {Library::kDense, Library::kGqaPrefill, Library::kGqaDecode,
                                         Library::kFloat8GqaDecode, Library::kMlaPrefill,
                                         Library::kMlaDecode, Library::kFloat8MlaDecode}})
               .value();
    if (gpu_->description().find("sm_90") == std::string_view::npos) {
      GTEST_SKIP() << "it needs a Hopper card";
    }
  }

  void TearDown() override { unsetenv("CONCLAVE_CUDA_HOST_CAPABILITY"); }

  // The libraries take only what fills the card, so a real one needs more heads.
  int Heads(int emulated) const {
    return gpu_->description().starts_with("Emulated") ? emulated : 32 * emulated;
  }

  // Returns how many jobs the libraries took.
  uint64_t ExpectTheCpusResults(const std::function<cuda::TrialJob(Probe&)>& make) {
    const std::unique_ptr<Device> cpu = MakeCpuDevice(1);
    Probe expected(*cpu);
    Probe found(*gpu_);
    const uint64_t jobs_before = gpu_->library_jobs();
    for (Probe* probe : {&expected, &found}) {
      const cuda::TrialJob job = make(*probe);
      job.queue();
      probe->Observe(job.out);
    }
    // The operands are rounded to bfloat16 up to three times on the way.
    EXPECT_TRUE(IsOk(found.status().ok() ? Compare(found, expected, 0x1p-6F, "the CPU's")
                                         : found.status()));
    return gpu_->library_jobs() - jobs_before;
  }

  uint64_t CheckGqa(Encoding cache, int window, const Parts& parts) {
    return ExpectTheCpusResults([&](Probe& probe) {
      return cuda::GqaJob(probe, {probe, parts}, {Heads(4), 2, 128, window}, cache);
    });
  }

  uint64_t CheckMla(Encoding cache_and_weights, const Parts& parts) {
    return ExpectTheCpusResults([&](Probe& probe) {
      return cuda::MlaJob(probe, {probe, parts},
                          {Heads(5), 192, cache_and_weights, cache_and_weights});
    });
  }

  std::unique_ptr<CudaDevice> gpu_;
};

TEST_F(LibraryAttentionTest, GqaChunksAmongShortSequences) {
  for (const Encoding cache : {Encoding::kBfloat16, Encoding::kFloat8}) {
    EXPECT_EQ(CheckGqa(cache, 0, {{300, 1}, {0, 195}, {20, 7}, {37, 192}, {5, 2}}), 2);
  }
}

TEST_F(LibraryAttentionTest, AChunkThatAWindowCutsKeepsShorterOnesFromTheLibrary) {
  EXPECT_EQ(CheckGqa(Encoding::kBfloat16, 210, {{0, 192}, {30, 193}, {0, 200}}), 1);
}

TEST_F(LibraryAttentionTest, AFloat16CacheStaysWithTheOwnKernels) {
  EXPECT_EQ(CheckGqa(Encoding::kFloat16, 0, {{3, 192}}), 0);
}

TEST_F(LibraryAttentionTest, GqaDecodeBesideAShortPrompt) {
  for (const Encoding cache : {Encoding::kBfloat16, Encoding::kFloat8}) {
    for (const int window : {0, 290}) {
      const auto make = [&](Probe& probe) {
        return cuda::GqaJob(probe, {probe, {{700, 2}, {300, 9}, {0, 1}, {290, 4}, {31, 5}}},
                            {8, 2, 128, window}, cache);
      };
      EXPECT_EQ(ExpectTheCpusResults(make), 1);
    }
  }
}

TEST_F(LibraryAttentionTest, MlaChunksAmongShortSequences) {
  EXPECT_GE(CheckMla(Encoding::kBfloat16, {{300, 1}, {0, 195}, {20, 7}, {37, 192}, {5, 2}}), 2);
}

// The working rows hold the keys and values of only some heads at a time.
TEST_F(LibraryAttentionTest, MlaInBandsOfHeadsWithFloat8) {
  EXPECT_GE(CheckMla(Encoding::kFloat8, {{120, 192}}), 2);
}

TEST_F(LibraryAttentionTest, MlaDecodeBesideAChunk) {
  const auto make = [](Probe& probe) {
    return cuda::MlaJob(probe, {probe, {{700, 2}, {0, 192}, {70, 1}}}, {34, 512});
  };
  EXPECT_GE(ExpectTheCpusResults(make), 2);
}

TEST_F(LibraryAttentionTest, MlaDecodeReadsAFloat8Cache) {
  const auto make = [](Probe& probe) {
    return cuda::MlaJob(probe, {probe, {{700, 2}, {70, 1}}}, {34, 512, Encoding::kFloat8});
  };
  EXPECT_EQ(ExpectTheCpusResults(make), 1);
}

TEST_F(LibraryAttentionTest, MlaStaysAbsorbedIfNotOneHeadCanBeExpanded) {
  const auto make = [](Probe& probe) { return cuda::MlaJob(probe, {probe, {{8, 192}}}, {1, 64}); };
  EXPECT_EQ(ExpectTheCpusResults(make), 0);
}

}  // namespace
}  // namespace conclave::kernels
