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
  const float* gates;
  const float* bias;

  float gate(size_t channel) const { return gates[channel] + bias[channel]; }
};

const float* FindToken(Rows step, const LatentCache& past, const SequenceRows& sequence,
                       int position) {
  const int index = position - sequence.first_position;
  if (index >= 0) return step.row(sequence.first_row + index);
  return reinterpret_cast<const float*>(FindLatent(past, sequence, position));
}

// Those of the entry that ends with `last`. They last until the thread's next call.
std::span<const Slot> ListSlots(Rows values, Rows gates, const Compressor& compressor,
                                const LiveRow& last) {
  const int ratio = compressor.entries.tokens_per_row;
  const int second_half = values.width - compressor.entries.format.width;
  const int own = last.position + 1 - ratio;
  thread_local std::vector<Slot> slots;
  slots.clear();
  for (int position = second_half > 0 ? std::max(0, own - ratio) : own; position <= last.position;
       ++position) {
    const int channel = position < own ? 0 : second_half;
    slots.push_back({FindToken(values, compressor.past_values, last.sequence, position) + channel,
                     FindToken(gates, compressor.past_gates, last.sequence, position) + channel,
                     compressor.position_bias + position % ratio * gates.width + channel});
  }
  return slots;
}

void Pool(std::span<const Slot> slots, std::span<float> entry) {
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
    NormAndRotateHead(entry.data(), {width, width, compressor.norm}, factors);
    WriteLatent(entry.data(), entries.format, to);
  });
}

}  // namespace conclave::kernels::cpu
