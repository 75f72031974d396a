#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>

#include "kernels/cache_scales.h"
#include "kernels/cuda/exchange/exchange_kernels.h"
#include "kernels/cuda/runtime/activations.h"
#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

// ---- Values

// A thread moves so many neighbouring channels at a time.
constexpr int kRun = 8;
constexpr int kRunThreads = 128;

struct Run {
  float values[kRun] = {};
};

// Rows are bfloat16. Channels beyond the width read as zeros.
__device__ Run LoadRun(Values row, int column, int width) {
  Run run;
  if (column >= width) return run;
  if (width % kRun == 0) {
    const uint4 loaded = *static_cast<const uint4*>((row + column).data);
    const uint32_t pairs[] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int pair = 0; pair < kRun / 2; ++pair) {
      run.values[2 * pair] = WidenPair(pairs[pair]).x;
      run.values[2 * pair + 1] = WidenPair(pairs[pair]).y;
    }
    return run;
  }
#pragma unroll
  for (int index = 0; index < kRun; ++index) {
    if (column + index < width) run.values[index] = row[column + index];
  }
  return run;
}

__device__ void StoreRun(const Run& run, Values row, int column, int width) {
  if (column >= width) return;
  const float* const values = run.values;
  if (width % kRun == 0) {
    *static_cast<uint4*>((row + column).data) = {
        RoundPair(values[0], values[1]), RoundPair(values[2], values[3]),
        RoundPair(values[4], values[5]), RoundPair(values[6], values[7])};
    return;
  }
#pragma unroll
  for (int index = 0; index < kRun; ++index) {
    if (column + index < width) row.Store(column + index, values[index]);
  }
}

struct Float8Run {
  uint2 codes = {};
  float scale = 0;
};

// The whole warp calls it, with neighbouring runs. The scale is chosen as for the FP8 libraries'
// inputs, so that when they round these values again they arrive at the same codes.
__device__ Float8Run Encode(const Run& run) {
  uint32_t largest = 0;
#pragma unroll
  for (const float value : run.values) largest = max(largest, MagnitudeBits(value));
  const float scale = CacheScale(WarpReduce<kScaleBlock / kRun>(largest, Largest()));
  const float inverse = 1 / scale;
  const auto pair = [&](int first) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({run.values[first] * inverse, run.values[first + 1] * inverse},
                                    __NV_SATFINITE, __NV_E4M3);
  };
  return {{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16}, scale};
}

__device__ Run Decode(Float8Run encoded) {
  Run run;
#pragma unroll
  for (int first = 0; first < kRun; first += 2) {
    const uint32_t word = first < kRun / 2 ? encoded.codes.x : encoded.codes.y;
    const auto codes = static_cast<__nv_fp8x2_storage_t>(word >> first % 4 * 8);
    const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
    run.values[first] = pair.x * encoded.scale;
    run.values[first + 1] = pair.y * encoded.scale;
  }
  return run;
}

struct Record {
  __device__ Record(const Records& all, int index) : data(all.at(index)), format(all.format) {}

  __device__ int32_t& expert(int choice) const { return Part<int32_t>(0)[choice]; }
  __device__ float& weight(int choice) const {
    return Part<float>(format.weights_offset())[choice];
  }
  __device__ float& scale(int column) const {
    return Part<float>(format.scales_offset())[column / kScaleBlock];
  }
  __device__ uint2& codes(int column) const {
    return Part<uint2>(format.values_offset())[column / kRun];
  }
  __device__ Values values() const { return {data + format.values_offset(), kGpuActivationType}; }

  template <typename Value>
  __device__ Value* Part(size_t offset) const {
    return reinterpret_cast<Value*>(data + offset);
  }

  std::byte* data;
  RecordFormat format;
};

// A block for each row and each kRunThreads runs.
LaunchShape ThreadPerRun(int rows, int width) {
  const int runs = DivideRoundingUp(width, kRun);
  return {dim3(rows, DivideRoundingUp(runs, kRunThreads)), dim3(ThreadsFor(runs, kRunThreads))};
}

__device__ int OwnColumn() {
  return (static_cast<int>(blockIdx.y) * kRunThreads + ThreadIndex()) * kRun;
}

// ---- Sorting

// It sorts last.
constexpr auto kNoKey = static_cast<uint32_t>(kElsewhere);
// A lane has so many keys in flight.
constexpr int kKeysPerLane = 4;

// Where the items that have one key come in a stable sort.
struct Bucket {
  int first = 0;
  int count = 0;
};

// The block reads every item's key, so blocks with different buckets need not talk. For each item
// it calls visit(item, whether it has the key, the bucket, how many earlier items have the key).
template <typename KeyOf, typename Visit>
__device__ Bucket FillBucket(int items, uint32_t key, KeyOf key_of, Visit visit) {
  const int per_warp = RoundUp(DivideRoundingUp(items, WarpCount()), kLanes);
  const int start = WarpIndex() * per_warp;
  const int stop = min(start + per_warp, items);
  Bucket seen;
#pragma unroll 4
  for (int item = start + LaneIndex(); item < stop; item += kLanes) {
    const uint32_t found = key_of(item);
    seen.first += static_cast<int>(found < key);
    seen.count += static_cast<int>(found == key);
  }
  const Bucket bucket{BlockReduce(seen.first, Sum()), BlockReduce(seen.count, Sum())};
  int earlier = __shfl_sync(kAllLanes, BlockRunningSum(seen.count) - seen.count, 0);

  for (int base = start; base < stop; base += kKeysPerLane * kLanes) {
    unsigned has_key = 0;
#pragma unroll
    for (int turn = 0; turn < kKeysPerLane; ++turn) {
      const int item = min(base + turn * kLanes + LaneIndex(), stop - 1);
      has_key |= static_cast<unsigned>(key_of(item) == key) << turn;
    }
#pragma unroll
    for (int turn = 0; turn < kKeysPerLane; ++turn) {
      const int item = base + turn * kLanes + LaneIndex();
      const bool inside = item < stop && (has_key >> turn & 1) != 0;
      const unsigned lanes = __ballot_sync(kAllLanes, inside);
      if (item < stop) visit(item, inside, bucket, earlier + CountLanesBefore(lanes));
      earlier += __popc(lanes);
    }
  }
  return bucket;
}

__device__ uint32_t OwnerOf(const ExpertOwners& owners, int32_t expert) {
  return expert >= 0 && expert < owners.experts ? __ldg(owners.ranks + expert) : kNoKey;
}

// ---- Outward

// A block for each rank, and a last one for what goes to none.
__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    PlanKernel(ExpertOwners owners, int assignments, Routing routing, DispatchPlan plan) {
  const uint32_t rank = static_cast<int>(blockIdx.x) < owners.group_size ? blockIdx.x : kNoKey;
  const auto owner = [&](int index) { return OwnerOf(owners, __ldg(routing.experts + index)); };
  const auto owner_if_first = [&](int index) {
    const uint32_t found = owner(index);
    bool is_first = true;
    for (int other = index - index % routing.per_row; other < index; ++other) {
      is_first &= owner(other) != found;
    }
    return is_first ? found : kNoKey;
  };
  const auto write_to = [&](int32_t* places) {
    return [=](int index, bool inside, Bucket bucket, int earlier) {
      if (inside) places[index] = rank == kNoKey ? kElsewhere : bucket.first + earlier;
    };
  };
  const Bucket records = FillBucket(assignments, rank, owner_if_first, write_to(plan.records));
  const Bucket slots = FillBucket(assignments, rank, owner, write_to(plan.slots));
  if (ThreadIndex() == 0 && rank != kNoKey) plan.totals[rank] = {records.count, slots.count};
}

__device__ void WriteChoices(Routing routing, int first, bool exists, const Record& record) {
#pragma unroll 1
  for (int choice = ThreadIndex(); choice < routing.per_row; choice += ThreadCount()) {
    record.expert(choice) = exists ? routing.experts[first + choice] : kElsewhere;
    record.weight(choice) = exists ? routing.weights[first + choice] : 0;
  }
}

// A row is read and rounded once, however many records it goes to.
__global__ void PackKernel(Rows rows, Routing routing, const int32_t* places, Records out) {
  const int row = static_cast<int>(blockIdx.x);
  const int column = OwnColumn();
  const bool exists = row < rows.count;
  const Run run = exists ? LoadRun(RowOf(rows, row), column, rows.width) : Run();
  const Float8Run encoded = out.format.is_float8 ? Encode(run) : Float8Run();

  const int first = row * routing.per_row;
#pragma unroll 1
  for (int copy = 0; copy < (places == nullptr ? 1 : routing.per_row); ++copy) {
    const int place = places == nullptr ? row : __ldg(places + first + copy);
    if (place == kElsewhere) continue;
    const Record record(out, place);
    if (blockIdx.y == 0) WriteChoices(routing, first, exists, record);
    if (!out.format.is_float8) {
      StoreRun(run, record.values(), column, rows.width);
    } else if (column < rows.width) {
      record.codes(column) = encoded.codes;
      if (column % kScaleBlock == 0) record.scale(column) = encoded.scale;
    }
  }
}

// ---- At the experts' rank

constexpr int kUnpackThreads = 512;

// Sorts the assignments of the rank's `which`-th expert, or after the last those of other ranks.
__device__ void GroupOneExpert(const ExpertOwners& owners, const Arrivals& arrivals, int which) {
  const int per_row = arrivals.records.format.per_row;
  const ExpertGroups& groups = arrivals.groups;
  const bool is_held = which < owners.held_count;
  const int expert = is_held ? owners.held[which] : owners.experts;
  const auto key_of = [&](int index) {
    const int32_t chosen = Record(arrivals.records, index / per_row).expert(index % per_row);
    return static_cast<int>(OwnerOf(owners, chosen)) == owners.rank ? static_cast<uint32_t>(chosen)
                                                                    : kNoKey;
  };
  const auto place = [&](int index, bool inside, Bucket bucket, int earlier) {
    if (!inside) {
      if (!is_held) arrivals.ordinals[index] = index - earlier;
      return;
    }
    const int slot = bucket.first + earlier;
    const bool has_slot = is_held && slot < arrivals.max_slots;
    groups.slots[index] = has_slot ? slot : kElsewhere;
    if (has_slot) groups.source_rows[slot] = index / per_row;
  };
  const Bucket bucket =
      FillBucket(arrivals.records.count * per_row, is_held ? expert : kNoKey, key_of, place);

  // The experts since the last one that is held have no slots, and so begin where this one does.
  const int offset = min(bucket.first, arrivals.max_slots);
  const int first = which == 0 ? 0 : owners.held[which - 1] + 1;
  for (int each = first + ThreadIndex(); each <= expert; each += ThreadCount()) {
    groups.offsets[each] = offset;
    if (arrivals.total_offsets != nullptr) arrivals.total_offsets[each] += offset;
  }
}

__device__ void UnpackOneRow(const ExpertOwners& owners, const Arrivals& arrivals, int row) {
  const Record record(arrivals.records, row);
  bool needed = false;
  for (int choice = LaneIndex(); choice < record.format.per_row; choice += kLanes) {
    needed |= static_cast<int>(OwnerOf(owners, record.expert(choice))) == owners.rank;
  }
  if (!__any_sync(kAllLanes, needed)) return;
  const int width = record.format.width;
  for (int column = ThreadIndex() * kRun; column < width; column += ThreadCount() * kRun) {
    const Run run = record.format.is_float8 ? Decode({record.codes(column), record.scale(column)})
                                            : LoadRun(record.values(), column, width);
    StoreRun(run, RowOf(arrivals.rows, row), column, width);
  }
}

// The blocks that sort come first, since they take longest. Then there is one for each row.
__global__ void __launch_bounds__(kUnpackThreads)
    UnpackKernel(ExpertOwners owners, Arrivals arrivals) {
  const int block = static_cast<int>(blockIdx.x);
  if (block <= owners.held_count) {
    GroupOneExpert(owners, arrivals, block);
  } else {
    UnpackOneRow(owners, arrivals, block - owners.held_count - 1);
  }
}

__global__ void ReturnKernel(Arrivals arrivals, Rows outputs, Returns returns, Rows out) {
  const int row = static_cast<int>(blockIdx.x);
  const int column = OwnColumn();
  const Record record(arrivals.records, row);
  Run sum;
  for (int choice = 0; choice < record.format.per_row; ++choice) {
    const int index = row * record.format.per_row + choice;
    const int32_t slot = __ldg(arrivals.groups.slots + index);
    if (slot == kElsewhere && returns != Returns::kEachAssignment) continue;
    const Run output =
        slot == kElsewhere ? Run() : LoadRun(RowOf(outputs, slot), column, out.width);
    if (returns == Returns::kSumOfEachRecord) {
      const float weight = record.weight(choice);
#pragma unroll
      for (int at = 0; at < kRun; ++at) {
        sum.values[at] = fmaf(weight, output.values[at], sum.values[at]);
      }
      continue;
    }
    const int place = returns == Returns::kEachSlot ? arrivals.ordinals[index] : index;
    if (place < out.count) StoreRun(output, RowOf(out, place), column, out.width);
  }
  if (returns == Returns::kSumOfEachRecord) StoreRun(sum, RowOf(out, row), column, out.width);
}

}  // namespace

void PlanDispatch(cudaStream_t stream, ExpertOwners owners, int rows, Routing routing,
                  DispatchPlan plan) {
  const int assignments = rows * routing.per_row;
  const dim3 block(ThreadsFor(assignments / kKeysPerLane));
  Launch(PlanKernel, {dim3(owners.group_size + 1), block, kCollectiveBytes}, stream, owners,
         assignments, routing, plan);
}

void PackPlannedRecords(cudaStream_t stream, Rows rows, Routing routing, const int32_t* places,
                        Records out) {
  Launch(PackKernel, ThreadPerRun(rows.count, rows.width), stream, rows, routing, places, out);
}

void PackRecords(cudaStream_t stream, Rows rows, Routing routing, Records out) {
  Launch(PackKernel, ThreadPerRun(out.count, rows.width), stream, rows, routing, nullptr, out);
}

void UnpackRecords(cudaStream_t stream, ExpertOwners owners, const Arrivals& arrivals) {
  const Records& records = arrivals.records;
  const int threads =
      std::max(records.count * records.format.per_row / kKeysPerLane, records.format.width / kRun);
  const dim3 grid(owners.held_count + 1 + records.count);
  Launch(UnpackKernel, {grid, dim3(ThreadsFor(threads, kUnpackThreads)), kCollectiveBytes}, stream,
         owners, arrivals);
}

void PackReturns(cudaStream_t stream, const Arrivals& arrivals, Rows outputs, Returns returns,
                 Rows out) {
  Launch(ReturnKernel, ThreadPerRun(arrivals.records.count, out.width), stream, arrivals, outputs,
         returns, out);
}

}  // namespace conclave::kernels::cuda
