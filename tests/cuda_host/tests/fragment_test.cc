// Compares the emulated mma and ldmatrix with the layouts that NVIDIA's CuTe declares for the same
// instructions. Without this, a kernel and the harness could share one misreading of the PTX
// manual.

#include "tests/cuda_host/tests/fixture.h"

#if __has_include(<cute/tensor.hpp>)

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <bit>
#include <cstring>
#include <random>

// clang-format off: the traits need the tensor library first.
#include <cute/tensor_impl.hpp>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
// clang-format on

#include "kernels/cuda/runtime/launch.h"
#include "kernels/cuda/runtime/ptx.h"

namespace conclave::kernels::cuda_host {
namespace {

// One lane's registers. Their elements are in the order in which CuTe numbers a lane's values.
template <typename Element>
struct Fragments {
  Element a[8];
  Element b[4];
  float c[4];
};

template <typename Element>
void Multiply(Fragments<Element>* lanes) {
  Fragments<Element>& own = lanes[threadIdx.x];
  uint32_t a[4];
  uint32_t b[2];
  std::memcpy(a, own.a, sizeof(a));
  std::memcpy(b, own.b, sizeof(b));
  if constexpr (std::is_same_v<Element, __half>) {
    cuda::MmaFloat16(own.c, a, b);
  } else {
    cuda::MmaBfloat16(own.c, a, b);
  }
}

template <bool kTransposed>
void Load(uint4* lanes) {
  // Rows need not be neighbours, nor in order.
  uint4* row = cuda::SharedMemory<uint4>() + threadIdx.x * 5 % 64;
  *row = lanes[threadIdx.x];
  SynchronizeWarp(kAllLanes, Site::current());
  uint32_t out[4];
  if constexpr (kTransposed) {
    cuda::LoadMatricesTransposed(out, row);
  } else {
    cuda::LoadMatrices(out, row);
  }
  lanes[threadIdx.x] = std::bit_cast<uint4>(out);
}

class FragmentTest : public HarnessTest {
 protected:
  // CuTe maps (lane, value) to m + 16 k in A, to n + 8 k in B, and to m + 16 n in C.
  template <typename Element, typename Traits>
  void CheckMma() {
    const std::vector<float> a = SmallIntegers(16 * 16);
    const std::vector<float> b = SmallIntegers(8 * 16);
    std::vector<float> c = SmallIntegers(16 * 8);
    std::vector<Fragments<Element>> lanes(kWarpSize);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int i = 0; i < 8; ++i) lanes[lane].a[i] = a[typename Traits::ALayout{}(lane, i)];
      for (int i = 0; i < 4; ++i) lanes[lane].b[i] = b[typename Traits::BLayout{}(lane, i)];
      for (int i = 0; i < 4; ++i) lanes[lane].c[i] = c[typename Traits::CLayout{}(lane, i)];
    }
    lanes = RunWarp(Multiply<Element>, lanes);
    for (int i = 0; i < 16 * 8; ++i) {
      for (int k = 0; k < 16; ++k) c[i] += a[i % 16 + 16 * k] * b[i / 16 + 8 * k];
    }
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int i = 0; i < 4; ++i) {
        ASSERT_EQ(lanes[lane].c[i], c[typename Traits::CLayout{}(lane, i)]) << lane << ", " << i;
      }
    }
  }

  // CuTe gives each bit that is moved a number, on both sides. Each element holds its first bit's.
  template <typename Traits>
  void CheckLoad(void (*kernel)(uint4*)) {
    using Row = std::array<uint16_t, 8>;
    const auto number = [](auto layout, int lane) {
      Row row;
      for (int i = 0; i < 8; ++i) row[i] = layout(lane, 16 * i);
      return row;
    };
    std::vector<uint4> lanes(kWarpSize);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      lanes[lane] = std::bit_cast<uint4>(number(typename Traits::SrcLayout{}, lane));
    }
    lanes = RunWarp(kernel, lanes);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      ASSERT_EQ(std::bit_cast<Row>(lanes[lane]), number(typename Traits::DstLayout{}, lane));
    }
  }

 private:
  template <typename T>
  std::vector<T> RunWarp(void (*kernel)(T*), const std::vector<T>& lanes) {
    T* data = Upload(lanes);
    cuda::Launch(kernel, {1, kWarpSize, 64 * sizeof(uint4)}, stream(), data);
    return Download(data, lanes.size());
  }

  // Their products and sums are exact.
  std::vector<float> SmallIntegers(size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::uniform_int_distribution(-100, 100)(random_);
    return values;
  }

  std::minstd_rand random_;
};

TEST_F(FragmentTest, MmaBfloat16) {
  CheckMma<__nv_bfloat16, cute::MMA_Traits<cute::SM80_16x8x16_F32BF16BF16F32_TN>>();
}

TEST_F(FragmentTest, MmaFloat16) {
  CheckMma<__half, cute::MMA_Traits<cute::SM80_16x8x16_F32F16F16F32_TN>>();
}

TEST_F(FragmentTest, LoadMatrices) {
  CheckLoad<cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>>(Load<false>);
}

TEST_F(FragmentTest, LoadMatricesTransposed) {
  CheckLoad<cute::Copy_Traits<cute::SM75_U16x8_LDSM_T>>(Load<true>);
}

}  // namespace
}  // namespace conclave::kernels::cuda_host

#else

TEST(FragmentTest, NeedsCute) {
  GTEST_SKIP() << "CuTe's headers were not found. Run scripts/test, or configure with "
                  "-DCUTE_INCLUDE_DIR=<CUTLASS's include folder>.";
}

#endif
