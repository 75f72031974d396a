// Pools tokens into compressed entries. There is too little work here to vectorise.
#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/attention/latent_rows.h"
#include "kernels/cpu/operations.h"
#include "kernels/cpu/scratch.h"

namespace conclave::kernels::cpu {
namespace {

// The channels with which one token takes part in an entry.
struct Slot {
  const float* values;
  const float* gates = nullptr;
  const float* bias = nullptr;

  float gate(size_t channel) const {
    return (gates != nullptr ? gates[channel] : 0) + (bias != nullptr ? bias[channel] : 0);
  }
};

// Those of the entry that ends with `last`. They last until the thread's next call.
std::span<const Slot> ListSlots(Rows values, Rows gates, const Compressor& compressor,
                                const LiveRow& last) {
  const int ratio = compressor.entries.tokens_per_row;
  const int second_half = values.width - compressor.entries.format.width;
  const int own = last.position + 1 - ratio;
  thread_local std::vector<Slot> slots;
  slots.clear();
  int first = second_half > 0 ? std::max(0, own - ratio) : own;
  if (compressor.pooling == Pooling::kLast) first = last.position;
  for (int position = first; position <= last.position; ++position) {
    const int channel = position < own ? 0 : second_half;
    Slot slot{FindToken(values, compressor.past_values, last.sequence, position) + channel};
    if (compressor.pooling == Pooling::kSoftmax) {
      slot.gates = FindToken(gates, compressor.past_gates, last.sequence, position) + channel;
    }
    if (compressor.position_bias != nullptr) {
      slot.bias = compressor.position_bias + position % ratio * gates.width + channel;
    }
    slots.push_back(slot);
  }
  return slots;
}

void Pool(std::span<const Slot> slots, std::span<float> entry) {
  if (slots.size() == 1)
    return static_cast<void>(std::copy_n(slots[0].values, entry.size(), entry.data()));
  for (size_t channel = 0; channel < entry.size(); ++channel) {
    float largest = -INFINITY;
    for (const Slot& slot : slots) largest = std::max(largest, slot.gate(channel));
    float sum = 0;
    float total = 0;
    for (const Slot& slot : slots) {
      const float weight = std::exp(slot.gate(channel) - largest);
      sum += weight * slot.values[channel];
      total += weight;
    }
    entry[channel] = sum / total;
  }
}

}  // namespace

void CpuDevice::Compress(Rows values, Rows gates, SequenceBatch batch,
                         const Compressor& compressor) {
  const LatentCache& entries = compressor.entries;
  const int ratio = entries.tokens_per_row;
  const int width = entries.format.width;
  const Rows unrotated = compressor.unrotated;
  std::fill(unrotated.row(0), unrotated.row(unrotated.count), 0.0F);
  ForEachLiveRow(pool_, batch, int64_t{16} * values.width, [&](const LiveRow& last) {
    if ((last.position + 1) % ratio != 0) return;
    std::byte* to = FindLatent(entries, last.sequence, last.position / ratio);
    if (to == nullptr) return;
    thread_local std::vector<float> scratch;
    const std::span<float> room = Room(scratch, width + 2 * compressor.rotary_pairs);
    const std::span<float> entry = room.first(width);
    const std::span<float> factors = room.subspan(width);
    Pool(ListSlots(values, gates, compressor, last), entry);
    FillRotaryFactors(last.position + 1 - ratio, compressor.inverse_frequencies, 1, factors);
    const int normed = compressor.norm.weight != nullptr ? width : 0;
    NormAndRotateHead(entry.data(), {width, normed, compressor.norm}, {});
    if (unrotated.data != nullptr) std::ranges::copy(entry, unrotated.row(last.index));
    const TailRotation at_start = {.head_size = 2 * compressor.rotary_pairs,
                                   .pairing = RotaryPairing::kHalves};
    NormAndRotateHead(entry.data(), compressor.rotates_start ? at_start : TailRotation{width},
                      factors);
    WriteLatent(entry.data(), entries.format, to);
  });
}

}  // namespace conclave::kernels::cpu
