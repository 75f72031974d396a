// The arguments of the operations in kernels/device.h. All are plain data, and every pointer in
// them addresses device memory.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/layer_math.h"
#include "base/matrix_format.h"
#include "kernels/expert_format.h"

namespace conclave::kernels {

// Activations: `count` contiguous rows of `width` values. A device is given only the types that
// Device::TakesActivations admits. It computes in float32, and rounds a result once, to store it.
struct Rows {
  void* data = nullptr;
  int count = 0;
  int width = 0;
  Encoding type = Encoding::kFloat32;

  // The address of a value, counting from the first row's first.
  constexpr void* at(ptrdiff_t index) const {
    return static_cast<std::byte*>(data) + index * static_cast<ptrdiff_t>(BytesPerValue(type));
  }
  constexpr Rows slice(int first, int length) const {
    return {at(static_cast<ptrdiff_t>(first) * width), length, width, type};
  }
  // The same values, in rows of a width that divides or joins these.
  constexpr Rows reshaped(int new_width) const {
    return {data, static_cast<int>(int64_t{count} * width / new_width), new_width, type};
  }

  bool operator==(const Rows&) const = default;

  // For kernels, once they know that the type is float32.
  constexpr float* floats() const { return static_cast<float*>(data); }
  constexpr float* row(int index) const { return floats() + static_cast<ptrdiff_t>(index) * width; }
};

// A weight in the layout that Device::PackMatrix gave it.
struct Matrix {
  MatrixFormat format;
  const std::byte* data = nullptr;
};

// The fused first projection of an MLP (w13), which computes activation(gate x) * (up x). The
// halves have one shape, but each keeps its own encoding.
struct GatedMatrix {
  Matrix gate;
  Matrix up;
  Activation activation = Activation::kSilu;
  float limit = 0;  // unless it is 0, gate x is first capped at this, and up x kept within ± this
};

// out = scale * (weight x + bias), or out += that when `accumulate` is set.
struct Projection {
  Matrix weight;
  const float* bias = nullptr;  // [weight rows], or null
  Rows out;
  float scale = 1;
  bool accumulate = false;
};

// An RMS norm: x * weight / sqrt(mean(x^2) + epsilon).
struct Norm {
  const float* weight = nullptr;
  float epsilon = 0;
};

// ---- Attention

// The consecutive rows that one sequence has in a step.
struct SequenceRows {
  int32_t first_row = 0;
  int32_t row_count = 0;
  int32_t first_position = 0;  // of `first_row` in the sequence's KV cache; RoPE's may differ
  int32_t table_offset = 0;    // where the sequence's pages start in PagedCache::page_table
};

// The sequences of a step, in row order. A step may be padded to a fixed size, so that it can be
// replayed: sequences of no rows may then follow, and so may rows that belong to no sequence. Those
// rows are not stored in the cache, and their attention outputs are zeros.
struct SequenceBatch {
  const SequenceRows* sequences = nullptr;
  int count = 0;
  // Unless it is 0, batches with one stamp have the same sequences, so a device may plan their
  // attention once.
  uint32_t stamp = 0;
};

// One that no recent batch has.
inline uint32_t NewBatchStamp() {
  static std::atomic<uint32_t> latest = 0;
  return ++latest;
}

// One layer's paged KV cache. Position p of a sequence is in page
// page_table[table_offset + p / page_tokens]; entries that lie wholly before every row's window are
// never read. A page takes page_tokens * GroupedRowBytes (base/cache_rows.h), in a layout of the
// device's choice. Its unwritten positions may hold anything, NaN included.
struct PagedCache {
  std::byte* pages = nullptr;
  const int32_t* page_table = nullptr;
  Encoding encoding = Encoding::kFloat32;
  int page_tokens = 0;  // a multiple of kPageTokenMultiple
  int kv_heads = 0;
  int head_size = 0;
};

inline constexpr int kPageTokenMultiple = 16;

// A step's queries, keys and values, as they were projected.
struct GqaInputs {
  Rows queries;
  Norm query_norm;
  Rows keys;
  Norm key_norm;
  Rows values;
  Rows factors;
  RotaryPairing pairing = RotaryPairing::kHalves;
};

// A device that need not be batch-invariant may treat long chunks of prefill apart, if the host
// knows them. These are none of a batch's sequences, or all that have at least kLeastChunkRows.
using Chunks = std::span<const SequenceRows>;
inline constexpr int kLeastChunkRows = 192;

// Causal grouped-query attention (GQA). Query head h reads key head h / (heads / kv_heads).
struct AttentionParams {
  float score_scale = 1;
  int window = 0;  // position p sees (p - window, p]; 0 means everything up to p
  Chunks chunks;
  const float* sinks = nullptr;  // for each head, a logit that has no value; or null
};

// ---- Experts

// Each row's choice of experts. Assignment `row * per_row + i` is the row's i-th choice.
struct Routing {
  int32_t* experts = nullptr;  // [rows, per_row], best first
  float* weights = nullptr;    // [rows, per_row]
  int per_row = 0;
  // If not null, the rows from *live_rows on are padding, and choose kElsewhere with no weight.
  const int32_t* live_rows = nullptr;
  // If not null, a row's experts are not chosen but are table[tokens[row]], which may repeat one.
  // The score is then not a softmax.
  const int32_t* table = nullptr;  // [vocabulary, per_row]
  const int32_t* tokens = nullptr;
  const float* expert_scales = nullptr;  // if not null, each multiplies its expert's weights

  constexpr float ScaleOf(int expert) const {
    return expert_scales != nullptr ? expert_scales[expert] : 1;
  }
};

// In place of an expert or a slot: this rank does not compute the assignment.
inline constexpr int32_t kElsewhere = -1;

// Assignments sorted by expert, and within an expert by their index.
struct ExpertGroups {
  int experts = 0;
  int32_t* offsets = nullptr;  // [experts + 1]: expert e has the slots offsets[e]..offsets[e + 1]
  int32_t* source_rows = nullptr;  // [assignments]: the input row of each slot
  int32_t* slots = nullptr;        // [assignments]: the slot of each assignment, or kElsewhere

  // A GPU's host can read neither the offsets nor a table of weights, so it picks kernels by these.
  HeldExperts held;
  int absent_assignments = 0;  // of the step's rows that went only to other ranks

  // If not null, each expert's biases, which are added to its products: [experts, outputs], or for
  // a GatedMatrix [experts, outputs, 2], with the gate's first.
  const float* biases = nullptr;

  constexpr const float* BiasesOf(int expert, int each) const {
    return biases != nullptr ? biases + ptrdiff_t{expert} * each : nullptr;
  }
};

}  // namespace conclave::kernels
