// The gated delta rule, a token at a time. The columns of a state do not affect each other, so a
// task takes a strip of them, which stays in the first-level cache, through all of a sequence's
// tokens. A saved state is [value heads, key size, value size].
#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/attention/latent_rows.h"
#include "kernels/cpu/operations.h"
#include "kernels/cpu/scratch.h"
#include "kernels/delta_token.h"
#include "kernels/gate_math.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/recurrent/delta_rule.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int kStripVectors = 4;
constexpr int kStripColumns = kStripVectors * kLanes;

void Normalize(float* values, int count, float gain) {
  const Vector scale = Splat(gain * UnitScale(Dot(values, values, count)));
  for (int index = 0; index < count; index += kLanes) {
    StoreUpTo(hn::Mul(LoadUpTo(values + index, count - index), scale), values + index,
              count - index);
  }
}

// Turns a head's logits into what its state is multiplied by.
void FindDecays(const DeltaRule& rule, int head, float* decays) {
  const int count = rule.head_decays();
  const float rate = std::exp(rule.log_rates[head]);
  const float* biases = rule.decay_biases + ptrdiff_t{head} * count;
  if (rule.least_decay == 0) {
    for (int index = 0; index < count; ++index) {
      decays[index] = std::exp(-rate * Softplus(decays[index] + biases[index]));
    }
    return;
  }
  for (int index = 0; index < count; index += kLanes) {
    const int left = count - index;
    const Vector logit = hn::Add(LoadUpTo(decays + index, left), LoadUpTo(biases + index, left));
    const Vector exponent = TimesSigmoid(Splat(rule.least_decay), hn::Mul(Splat(rate), logit));
    StoreUpTo(ExpOfNonPositive(exponent), decays + index, left);
  }
}

// Brings a row's inputs into the form that the recurrence reads, and keeps them for a replay.
void PrepareRow(const DeltaRule& rule, const LiveRow& row) {
  float* past = FindFloats(rule.past, row.sequence, row.position);
  for (int head = 0; head < rule.value_heads(); ++head) {
    const DeltaToken token = DeltaToken::InStep(rule, row.index, head);
    if (DeltaToken::LeadsKeyHead(rule, head)) {
      Normalize(token.query, rule.key_size, 1 / std::sqrt(static_cast<float>(rule.key_size)));
      Normalize(token.key, rule.key_size, 1);
    }
    FindDecays(rule, head, token.decays);
    *token.strength = Sigmoid(*token.strength);
    if (past == nullptr) continue;
    const DeltaToken kept = DeltaToken::InPast(rule, past, head);
    std::copy_n(token.key, rule.key_size, kept.key);
    std::copy_n(token.value, rule.value_size, kept.value);
    std::copy_n(token.decays, rule.head_decays(), kept.decays);
    *kept.strength = *token.strength;
  }
}

class StateStrip {
 public:
  StateStrip(const DeltaRule& rule, int head, int first_column)
      : rule_(rule),
        first_column_(first_column),
        columns_(std::min(kStripColumns, rule.value_size - first_column)),
        saved_offset_(ptrdiff_t{head} * rule.key_size * rule.value_size + first_column) {
    thread_local std::vector<float> scratch;
    state_ = AlignedRoom(scratch, static_cast<size_t>(rule.key_size) * kStripColumns);
  }

  // Null stands for zeros.
  void Restore(const float* saved) {
    for (ptrdiff_t key = 0; key < rule_.key_size; ++key) {
      Vector line[kStripVectors];
      LoadColumns(saved != nullptr ? saved + saved_offset_ + key * rule_.value_size : nullptr,
                  line);
      CONCLAVE_UNROLL for (int index = 0; index < kStripVectors; ++index) {
        Store(line[index], At(key, index));
      }
    }
  }

  void Save(float* saved) const {
    for (ptrdiff_t key = 0; key < rule_.key_size; ++key) {
      std::copy_n(At(key, 0), columns_, saved + saved_offset_ + key * rule_.value_size);
    }
  }

  // `out` is the head's output, or null for a token that is replayed.
  void Advance(const DeltaToken& token, float* out) {
    const ptrdiff_t decay_stride = rule_.head_decays() > 1 ? 1 : 0;
    Vector change[kStripVectors];
    LoadColumns(token.value + first_column_, change);
    for (ptrdiff_t key = 0; key < rule_.key_size; ++key) {
      const Vector weight = Splat(token.key[key] * token.decays[key * decay_stride]);
      CONCLAVE_UNROLL for (int index = 0; index < kStripVectors; ++index) {
        change[index] = hn::NegMulAdd(weight, Load(At(key, index)), change[index]);
      }
    }
    Vector sums[kStripVectors];
    CONCLAVE_UNROLL for (int index = 0; index < kStripVectors; ++index) {
      change[index] = hn::Mul(change[index], Splat(*token.strength));
      sums[index] = Splat(0);
    }
    const float* query = out != nullptr ? token.query : token.key;
    for (ptrdiff_t key = 0; key < rule_.key_size; ++key) {
      const Vector decay = Splat(token.decays[key * decay_stride]);
      const Vector own = Splat(token.key[key]);
      const Vector asked = Splat(query[key]);
      CONCLAVE_UNROLL for (int index = 0; index < kStripVectors; ++index) {
        const Vector next = hn::MulAdd(own, change[index], hn::Mul(decay, Load(At(key, index))));
        Store(next, At(key, index));
        sums[index] = hn::MulAdd(asked, next, sums[index]);
      }
    }
    if (out == nullptr) return;
    CONCLAVE_UNROLL for (int index = 0; index < kStripVectors; ++index) {
      const int left = columns_ - index * kLanes;
      if (left > 0) StoreUpTo(sums[index], out + first_column_ + ptrdiff_t{index} * kLanes, left);
    }
  }

 private:
  HWY_INLINE float* At(ptrdiff_t key, ptrdiff_t vector) const {
    return state_ + key * kStripColumns + vector * kLanes;
  }

  HWY_INLINE void LoadColumns(const float* from, Vector (&vectors)[kStripVectors]) const {
    CONCLAVE_UNROLL for (int index = 0; index < kStripVectors; ++index) {
      const int left = from != nullptr ? columns_ - index * kLanes : 0;
      vectors[index] = left > 0 ? LoadUpTo(from + ptrdiff_t{index} * kLanes, left) : Splat(0);
    }
  }

  const DeltaRule& rule_;
  const int first_column_;
  const int columns_;
  const ptrdiff_t saved_offset_;
  float* state_;
};

int CountStrips(const DeltaRule& rule) { return DivideRoundingUp(rule.value_size, kStripColumns); }

void RunStrip(const DeltaRule& rule, const SequenceRows& sequence, int task, Rows out) {
  const int head = task / CountStrips(rule);
  StateStrip strip(rule, head, task % CountStrips(rule) * kStripColumns);
  const int saved = sequence.first_position / kTokensPerState;
  strip.Restore(saved > 0 ? FindFloats(rule.states, sequence, saved - 1) : nullptr);
  for (int position = saved * kTokensPerState; position < sequence.first_position; ++position) {
    strip.Advance(DeltaToken::InPast(rule, FindFloats(rule.past, sequence, position), head),
                  nullptr);
  }
  for (int index = 0; index < sequence.row_count; ++index) {
    const LiveRow row = RowOf(sequence, index);
    strip.Advance(DeltaToken::InStep(rule, row.index, head),
                  out.row(row.index) + ptrdiff_t{head} * rule.value_size);
    if ((row.position + 1) % kTokensPerState != 0) continue;
    if (float* state = FindFloats(rule.states, sequence, row.position / kTokensPerState)) {
      strip.Save(state);
    }
  }
}

}  // namespace
}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace conclave::kernels::cpu {

HWY_EXPORT(PrepareRow);
HWY_EXPORT(CountStrips);
HWY_EXPORT(RunStrip);

void CpuDevice::RunDeltaRule(const DeltaRule& rule, SequenceBatch batch, Rows out) {
  ZeroPadding(batch, out);
  ForEachLiveRow(pool_, batch, int64_t{4} * rule.past_width(),
                 [&](const LiveRow& row) { HWY_DYNAMIC_DISPATCH(PrepareRow)(rule, row); });
  const int tasks = rule.value_heads() * HWY_DYNAMIC_DISPATCH(CountStrips)(rule);
  pool_.ForEachTask(
      batch.count,
      [&](int sequence) -> ThreadPool::JobSize {
        const int rows = batch.sequences[sequence].row_count;
        return {.tasks = rows > 0 ? tasks : 0, .cost = int64_t{rows} * rule.states.format.width};
      },
      [&](int sequence, int task) {
        HWY_DYNAMIC_DISPATCH(RunStrip)(rule, batch.sequences[sequence], task, out);
      });
}

}  // namespace conclave::kernels::cpu
#endif
