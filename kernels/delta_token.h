// Where one token's inputs to the delta rule lie. Every device shares this.
#pragma once

#include <cstddef>

#include "kernels/recurrent_operations.h"

namespace conclave::kernels {

// Those of one value head.
struct DeltaToken {
  float* query = nullptr;  // null for a token that is only replayed
  float* key = nullptr;
  float* value = nullptr;
  float* decays = nullptr;
  float* strength = nullptr;

  static constexpr int KeyHeadOf(const DeltaRule& rule, int head) {
    return head / (rule.value_heads() / rule.key_heads);
  }

  // Whether it is the first of those that share a key head.
  static constexpr bool LeadsKeyHead(const DeltaRule& rule, int head) {
    return head % (rule.value_heads() / rule.key_heads) == 0;
  }

  static constexpr DeltaToken InStep(const DeltaRule& rule, int row, int head) {
    const auto at = [row](Runs runs, int index) {
      return runs.floats() + row * runs.outer + index * runs.inner;
    };
    return {at(rule.queries, KeyHeadOf(rule, head)), at(rule.keys, KeyHeadOf(rule, head)),
            at(rule.values, head), rule.decays.row(row) + head * rule.head_decays(),
            rule.strengths.row(row) + head};
  }

  // `past` is the token's row of DeltaRule::past.
  static constexpr DeltaToken InPast(const DeltaRule& rule, float* past, int head) {
    return {nullptr, past + KeyHeadOf(rule, head) * rule.key_size,
            past + rule.past_values() + head * rule.value_size,
            past + rule.past_decays() + head * rule.head_decays(),
            past + rule.past_strengths() + head};
  }
};

}  // namespace conclave::kernels
