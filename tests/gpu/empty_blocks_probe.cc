// Counts the blocks of a rank's two expert multiplies that find no tile, for bench/gpu_counts.
//
//     empty_blocks_probe MULTIPROCESSORS RANKS ROWS EXPERTS PER_ROW HIDDEN WIDTH
//
// Each of the ranks has ROWS rows, which choose their experts at random. It prints the kernel, and
// over some steps the blocks that were launched and those that were empty.
#include <algorithm>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "base/status.h"
#include "kernels/cuda/multiply/multiply_tiling.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kSteps = 12;

struct Group {
  int multiprocessors;
  int ranks;
  int rows;
  int experts;
  int per_row;
  int hidden;
  int width;

  int assignments() const { return ranks * rows * per_row; }
};

// It walks the tiles as the multiply does, and adds up the outputs in those of each block.
__global__ void CountOutputsKernel(MultiplyJob job, Tiling tiling, int* outputs) {
  const auto count = [&](const Tile& tile, int first_output) {
    const int width = min(tiling.outputs, tile.projection.out.width - first_output);
    if (ThreadIndex() == 0) outputs[blockIdx.x] += tile.rows * width;
  };
  if (job.is_streamed()) {
    ForEachStreamedTile(job, tiling, count);
  } else {
    ForEachTiledTile(job, tiling, [&](const Tile& tile) { count(tile, tile.first_output); });
  }
}

template <typename Value>
class DeviceArray {
 public:
  explicit DeviceArray(const std::vector<Value>& values) : count_(values.size()) {
    CONCLAVE_CHECK(cudaMalloc(&data_, sizeof(Value) * count_) == cudaSuccess);
    cudaMemcpy(data_, values.data(), sizeof(Value) * count_, cudaMemcpyHostToDevice);
  }
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data_); }

  Value* get() const { return data_; }

  std::vector<Value> Download() const {
    std::vector<Value> values(count_);
    cudaMemcpy(values.data(), data_, sizeof(Value) * count_, cudaMemcpyDeviceToHost);
    return values;
  }

 private:
  size_t count_;
  Value* data_ = nullptr;
};

// Of a rank that holds every `ranks`-th expert.
std::vector<int32_t> RandomOffsets(const Group& group, std::mt19937& random) {
  std::vector<int> experts(group.experts);
  std::iota(experts.begin(), experts.end(), 0);
  std::vector<int32_t> offsets(group.experts + 1);
  std::vector<int> chosen(group.per_row);
  for (int row = 0; row < group.ranks * group.rows; ++row) {
    std::sample(experts.begin(), experts.end(), chosen.begin(), group.per_row, random);
    for (const int expert : chosen) offsets[expert + 1] += expert % group.ranks == 0 ? 1 : 0;
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  return offsets;
}

void Report(const Group& group) {
  std::mt19937 random;
  int64_t blocks = 0;
  int64_t empty = 0;
  MultiplyJob job{.rows = group.assignments()};
  for (int step = 0; step < kSteps; ++step) {
    const std::vector<int32_t> offsets = RandomOffsets(group, random);
    const DeviceArray on_device(offsets);
    job.groups = {.experts = group.experts, .offsets = on_device.get()};
    for (const bool gated : {true, false}) {
      job.gated = gated;
      job.in.width = gated ? group.hidden : group.width;
      job.projections[0].out.width = gated ? group.width : group.hidden;
      const Tiling tiling = job.is_streamed()
                                ? Tiling::Streamed(job, group.multiprocessors)
                                : Tiling::Tiled(job, group.multiprocessors, kScratchBytes);
      const DeviceArray outputs(std::vector<int>(tiling.blocks, 0));
      Launch(CountOutputsKernel, {tiling.blocks, kLanes, kTileBytes}, nullptr, job, tiling,
             outputs.get());
      const std::vector<int> found = outputs.Download();
      CONCLAVE_CHECK(std::reduce(found.begin(), found.end()) ==
                     offsets.back() * job.projections[0].out.width);
      blocks += tiling.blocks;
      empty += std::ranges::count(found, 0);
    }
  }
  fmt::print("{} {} {}\n", job.is_streamed() ? "streamed" : "tiled", blocks, empty);
}

}  // namespace
}  // namespace conclave::kernels::cuda

int main(int argc, char** argv) {
  if (argc != 8) return 2;
  const auto number = [argv](int index) { return std::stoi(argv[index]); };
  conclave::kernels::cuda::Report(
      {number(1), number(2), number(3), number(4), number(5), number(6), number(7)});
}
