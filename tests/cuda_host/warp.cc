// The operations that a warp's lanes perform together. Each lane leaves its operands, and the last
// to arrive computes the results of all.

#include <cuda_fp16.h>

#include <bit>
#include <cstring>

#include "tests/cuda_host/block.h"
#include "tests/cuda_host/tally.h"
#include "tests/cuda_host/violation.h"

namespace conclave::kernels::cuda_host {
namespace {

using Lanes = std::span<void* const>;

template <typename Operands>
Operands& Of(Lanes lanes, size_t lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

void CheckMask(uint32_t mask) {
  if (mask != kAllLanes) Violation("collectives must name all lanes: found mask {:#x}", mask);
}

void CheckWholeWarp(Lanes lanes) {
  if (lanes.size() != kWarpSize) {
    Violation("mma and ldmatrix need a whole warp: found {} lanes", lanes.size());
  }
}

struct ShuffleOperands {
  Shuffle kind;
  int operand;
  int width;
  uint64_t bits;
  uint64_t result;
};

// A lane whose source is outside its segment of `width` lanes keeps its own value, except that an
// exclusive-or may read from an earlier segment.
int SourceLane(const ShuffleOperands& shuffle, int lane) {
  const int first = lane & -shuffle.width;
  const int last = first + shuffle.width - 1;
  const int operand = shuffle.operand & (kWarpSize - 1);
  switch (shuffle.kind) {
    case Shuffle::kIndex:
      return first + (operand & (shuffle.width - 1));
    case Shuffle::kUp:
      return lane - operand >= first ? lane - operand : lane;
    case Shuffle::kDown:
      return lane + operand <= last ? lane + operand : lane;
    case Shuffle::kXor:
      return (lane ^ operand) <= last ? lane ^ operand : lane;
  }
  return lane;
}

void ComputeShuffle(Lanes lanes) {
  for (size_t lane = 0; lane < lanes.size(); ++lane) {
    auto& shuffle = Of<ShuffleOperands>(lanes, lane);
    const size_t source = SourceLane(shuffle, static_cast<int>(lane));
    shuffle.result = source < lanes.size() ? Of<ShuffleOperands>(lanes, source).bits : UINT64_MAX;
  }
}

void ComputeBallot(Lanes lanes) {
  uint32_t votes = 0;
  for (size_t lane = 0; lane < lanes.size(); ++lane) votes |= Of<uint32_t>(lanes, lane) << lane;
  for (size_t lane = 0; lane < lanes.size(); ++lane) Of<uint32_t>(lanes, lane) = votes;
}

struct MmaOperands {
  float* accumulator;
  const uint32_t* a;
  const uint32_t* b;
};

float WidenBfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

// A table, because converting in software would take longer than the multiplication.
const std::vector<float> kFloat16Values = [] {
  std::vector<float> values(1 << 16);
  for (size_t bits = 0; bits < values.size(); ++bits) {
    values[bits] = __half2float(__half_raw{static_cast<uint16_t>(bits)});
  }
  return values;
}();

float WidenFloat16(uint16_t bits) { return kFloat16Values[bits]; }

template <float (*Widen)(uint16_t)>
void ComputeMma(Lanes lanes) {
  CheckWholeWarp(lanes);
  GetTally().multiply_adds += uint64_t{16} * 16 * 8;
  StreamTime() += std::chrono::nanoseconds(10);
  float a[16][16];
  float b[16][8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& operands = Of<MmaOperands>(lanes, lane);
    const int group = lane / 4;
    const int pair = lane % 4 * 2;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      a[group + i % 2 * 8][pair + i / 2 * 8] = Widen(operands.a[i]);
      a[group + i % 2 * 8][pair + i / 2 * 8 + 1] = Widen(operands.a[i] >> 16);
    }
    for (int i = 0; i < 2; ++i) {
      b[pair + i * 8][group] = Widen(operands.b[i]);
      b[pair + i * 8 + 1][group] = Widen(operands.b[i] >> 16);
    }
  }
  for (int row = 0; row < 16; ++row) {
    float sums[8] = {};
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) sums[column] += a[row][k] * b[k][column];
    }
#pragma GCC unroll 8
    for (int column = 0; column < 8; ++column) {
      float* accumulator = Of<MmaOperands>(lanes, row % 8 * 4 + column / 2).accumulator;
      accumulator[row / 8 * 2 + column % 2] += sums[column];
    }
  }
}

struct LoadOperands {
  uint32_t* out;
  uint16_t row[8];
};

template <bool kTransposed>
void ComputeLoad(Lanes lanes) {
  CheckWholeWarp(lanes);
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const int group = lane / 4;
    const int pair = lane % 4 * 2;
#pragma GCC unroll 4
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto at = [&](int row, int column) -> uint32_t {
        return Of<LoadOperands>(lanes, matrix * 8 + row).row[column];
      };
      Of<LoadOperands>(lanes, lane).out[matrix] = kTransposed
                                                      ? at(pair, group) | at(pair + 1, group) << 16
                                                      : at(group, pair) | at(group, pair + 1) << 16;
    }
  }
}

}  // namespace

void SynchronizeWarp(uint32_t mask, Site site) {
  CheckMask(mask);
  Block::Current().JoinCollective([](Lanes) {}, nullptr, site);
}

uint64_t ShuffleBits(Shuffle kind, uint32_t mask, uint64_t bits, int operand, int width,
                     Site site) {
  CheckMask(mask);
  if (width < 1 || width > kWarpSize || (width & (width - 1)) != 0) {
    Violation("a shuffle's width is a power of two up to 32: found {}", width);
  }
  ShuffleOperands operands{kind, operand, width, bits};
  Block::Current().JoinCollective(ComputeShuffle, &operands, site);
  return operands.result;
}

uint32_t Ballot(uint32_t mask, bool predicate, Site site) {
  CheckMask(mask);
  uint32_t votes = predicate ? 1 : 0;
  Block::Current().JoinCollective(ComputeBallot, &votes, site);
  return votes;
}

void Mma(MmaInput input, float* accumulator, const uint32_t* a, const uint32_t* b, Site site) {
  MmaOperands operands{accumulator, a, b};
  Block::Current().JoinCollective(
      input == MmaInput::kBfloat16 ? ComputeMma<WidenBfloat16> : ComputeMma<WidenFloat16>,
      &operands, site);
}

void LoadMatrices(bool transposed, uint32_t* out, const void* shared_row, Site site) {
  Block& block = Block::Current();
  block.CheckSharedRow(shared_row);
  LoadOperands operands{out};
  std::memcpy(operands.row, shared_row, sizeof(operands.row));
  block.JoinCollective(transposed ? ComputeLoad<true> : ComputeLoad<false>, &operands, site);
}

}  // namespace conclave::kernels::cuda_host
