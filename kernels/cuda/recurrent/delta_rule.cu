// The gated delta rule. The columns of a state do not affect each other, so a block keeps some in
// its registers through all of a sequence's tokens. It fetches the tokens between two saved states
// into shared memory at once, and then needs no barrier among them. A saved state is
// [value heads, key size, value size].
#include <cmath>

#include "kernels/cuda/latent/latent_cache.h"
#include "kernels/cuda/recurrent/recurrent_kernels.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/delta_token.h"
#include "kernels/gate_math.h"

namespace conclave::kernels::cuda {
namespace {

// So many neighbouring lanes share a column. They take its keys in turn, four at a time.
constexpr int kColumnLanes = 4;
constexpr int kLaneQuads = kMaxDeltaKeySize / 4 / kColumnLanes;
constexpr int kBlockColumns = 32;
constexpr int kDeltaThreads = kBlockColumns * kColumnLanes;

// Called by a whole warp. `kept` may be null.
__device__ void NormalizeHead(float* values, int count, float gain, float* kept) {
  float squares = 0;
  for (int index = LaneIndex(); index < count; index += kLanes) {
    squares = fmaf(values[index], values[index], squares);
  }
  const float scale = gain * UnitScale(WarpReduce(squares, Sum()));
  for (int index = LaneIndex(); index < count; index += kLanes) {
    values[index] *= scale;
    if (kept != nullptr) kept[index] = values[index];
  }
}

// Brings the inputs into the form that the recurrence reads, and keeps them for a replay. A warp
// takes one value head of a row.
__global__ void PrepareDeltaKernel(DeltaRule rule, SequenceBatch batch, Rows out) {
  const int row = WarpIndexInGrid() / rule.value_heads();
  const int head = WarpIndexInGrid() % rule.value_heads();
  if (row >= out.count) return;
  const SequenceRows* sequence = FindSequence(batch, row);
  if (sequence == nullptr) {
    for (int index = LaneIndex(); index < rule.value_size; index += kLanes) {
      RowOf(out, row).Store(head * rule.value_size + index, 0);
    }
    return;
  }
  const DeltaToken token = DeltaToken::InStep(rule, row, head);
  float* past = FindFloats(rule.past, *sequence, PositionOfRow(*sequence, row));
  const DeltaToken kept = past != nullptr ? DeltaToken::InPast(rule, past, head) : DeltaToken{};
  if (DeltaToken::LeadsKeyHead(rule, head)) {
    NormalizeHead(token.query, rule.key_size, 1 / sqrtf(static_cast<float>(rule.key_size)),
                  nullptr);
    NormalizeHead(token.key, rule.key_size, 1, kept.key);
  }
  const float rate = expf(__ldg(rule.log_rates + head));
  for (int index = LaneIndex(); index < rule.head_decays(); index += kLanes) {
    const float logit =
        token.decays[index] + __ldg(rule.decay_biases + (head * rule.head_decays() + index));
    token.decays[index] = expf(rule.least_decay == 0 ? -rate * Softplus(logit)
                                                     : rule.least_decay * Sigmoid(rate * logit));
    if (past != nullptr) kept.decays[index] = token.decays[index];
  }
  for (int index = LaneIndex(); past != nullptr && index < rule.value_size; index += kLanes) {
    kept.value[index] = token.value[index];
  }
  if (LaneIndex() != 0) return;
  *token.strength = Sigmoid(*token.strength);
  if (past != nullptr) *kept.strength = *token.strength;
}

// Channels beyond a head's end are zeros.
struct alignas(16) StagedToken {
  float query[kMaxDeltaKeySize];
  float key[kMaxDeltaKeySize];
  float decays[kMaxDeltaKeySize];
  float value[kBlockColumns];
  float strength;
};

// The block's columns of one head's state.
class StateColumns {
 public:
  __device__ StateColumns(const DeltaRule& rule, int head, int first_column)
      : rule_(rule), head_(head), first_column_(first_column) {}

  __device__ void Restore(float* saved) {
    ForEachSaved(saved, [](float& own, const float& stored) { own = stored; });
  }
  __device__ void Save(float* saved) {
    ForEachSaved(saved, [](const float& own, float& stored) { stored = own; });
  }

  // Called by a whole warp.
  __device__ void Stage(const DeltaToken& token, StagedToken& staged) const {
    const int decay_stride = rule_.head_decays() > 1 ? 1 : 0;
#pragma unroll
    for (int turn = 0; turn < kMaxDeltaKeySize / kLanes; ++turn) {
      const int key = turn * kLanes + LaneIndex();
      const bool exists = key < rule_.key_size;
      staged.query[key] = exists && token.query != nullptr ? token.query[key] : 0;
      staged.key[key] = exists ? token.key[key] : 0;
      staged.decays[key] = exists ? token.decays[ptrdiff_t{key} * decay_stride] : 0;
    }
    const int column = first_column_ + LaneIndex();
    staged.value[LaneIndex()] = column < rule_.value_size ? token.value[column] : 0;
    if (LaneIndex() == 0) staged.strength = *token.strength;
  }

  // Returns the output of this lane's column. Four sums hide the latency of a multiply-add.
  __device__ float Advance(const StagedToken& token) {
    float4 keys[kLaneQuads];
    float recalled[4] = {};
#pragma unroll
    for (int quad = 0; quad < kLaneQuads; ++quad) {
      keys[quad] = QuadOf(token.key, quad);
      const float4 decays = QuadOf(token.decays, quad);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        state_[quad][index] = __fmul_rn(state_[quad][index], PartOf(decays, index));
        recalled[index] = fmaf(PartOf(keys[quad], index), state_[quad][index], recalled[index]);
      }
    }
    const float value = token.value[ThreadIndex() / kColumnLanes];
    const float change = token.strength * (value - SumOfColumn(recalled));
    float sums[4] = {};
#pragma unroll
    for (int quad = 0; quad < kLaneQuads; ++quad) {
      const float4 query = QuadOf(token.query, quad);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        state_[quad][index] = fmaf(PartOf(keys[quad], index), change, state_[quad][index]);
        sums[index] = fmaf(PartOf(query, index), state_[quad][index], sums[index]);
      }
    }
    return SumOfColumn(sums);
  }

  // It may lie beyond the head.
  __device__ int column() const { return first_column_ + ThreadIndex() / kColumnLanes; }

 private:
  __device__ static int FirstKey(int quad) {
    return 4 * (quad * kColumnLanes + ThreadIndex() % kColumnLanes);
  }
  __device__ static float4 QuadOf(const float* channels, int quad) {
    return *reinterpret_cast<const float4*>(channels + FirstKey(quad));
  }
  __device__ static float PartOf(float4 quad, int index) {
    return index < 2 ? (index == 0 ? quad.x : quad.y) : (index == 2 ? quad.z : quad.w);
  }
  __device__ static float SumOfColumn(const float (&sums)[4]) {
    return WarpReduce<kColumnLanes>((sums[0] + sums[1]) + (sums[2] + sums[3]), Sum());
  }

  template <typename Visit>
  __device__ void ForEachSaved(float* saved, Visit visit) {
    if (saved == nullptr || column() >= rule_.value_size) return;
    saved += head_ * rule_.key_size * rule_.value_size + column();
#pragma unroll
    for (int quad = 0; quad < kLaneQuads; ++quad) {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int key = FirstKey(quad) + index;
        if (key < rule_.key_size)
          visit(state_[quad][index], saved[ptrdiff_t{key} * rule_.value_size]);
      }
    }
  }

  const DeltaRule& rule_;
  const int head_;
  const int first_column_;
  float state_[kLaneQuads][4] = {};
};

// blockIdx is the sequence, the head and the block of columns.
__global__ void __launch_bounds__(kDeltaThreads)
    DeltaRuleKernel(DeltaRule rule, SequenceBatch batch, Rows out) {
  static_assert(kBlockColumns == kLanes);
  const SequenceRows sequence = batch.sequences[blockIdx.x];
  if (sequence.row_count == 0) return;
  const int head = static_cast<int>(blockIdx.y);
  StateColumns state(rule, head, static_cast<int>(blockIdx.z) * kBlockColumns);
  auto* staged = SharedMemory<StagedToken>();
  const int end = sequence.first_position + sequence.row_count;
  const auto row_of = [&](int position) {
    return sequence.first_row + position - sequence.first_position;
  };

  int run = sequence.first_position / kTokensPerState;
  if (run > 0) state.Restore(FindFloats(rule.states, sequence, run - 1));
  for (; run * kTokensPerState < end; ++run) {
    const int first = run * kTokensPerState;
    const int count = min(end - first, kTokensPerState);
    for (int index = WarpIndex(); index < count; index += WarpCount()) {
      const int position = first + index;
      state.Stage(position < sequence.first_position
                      ? DeltaToken::InPast(rule, FindFloats(rule.past, sequence, position), head)
                      : DeltaToken::InStep(rule, row_of(position), head),
                  staged[index]);
    }
    __syncthreads();
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      const float result = state.Advance(staged[index]);
      if (first + index >= sequence.first_position && ThreadIndex() % kColumnLanes == 0 &&
          state.column() < rule.value_size) {
        RowOf(out, row_of(first + index)).Store(head * rule.value_size + state.column(), result);
      }
    }
    if (count == kTokensPerState) state.Save(FindFloats(rule.states, sequence, run));
    __syncthreads();
  }
}

}  // namespace

void RunDeltaRule(cudaStream_t stream, const DeltaRule& rule, SequenceBatch batch, Rows out) {
  Launch(PrepareDeltaKernel, WarpPerItem(out.count * rule.value_heads()), stream, rule, batch, out);
  Launch(DeltaRuleKernel,
         {dim3(batch.count, rule.value_heads(), DivideRoundingUp(rule.value_size, kBlockColumns)),
          dim3(kDeltaThreads), sizeof(StagedToken) * kTokensPerState},
         stream, rule, batch, out);
}

}  // namespace conclave::kernels::cuda
