// The arithmetic of a RoutingRule, which every device shares.
#pragma once

#include <cmath>
#include <limits>

#include "base/layer_math.h"
#include "kernels/gate_math.h"
#include "kernels/host_device.h"

namespace conclave::kernels {

// One row of a router's logits.
struct RouterRow {
  static constexpr float kLeast = -std::numeric_limits<float>::infinity();

  const float* logits = nullptr;
  int experts = 0;
  RoutingRule rule;
  const float* bias = nullptr;

  constexpr bool is_softmax() const { return rule.score == ExpertScore::kSoftmax; }
  constexpr bool drops_groups() const { return rule.kept_groups < rule.groups; }
  constexpr int group_size() const { return experts / rule.groups; }

  // Under softmax this is not yet divided by the total, and is 1 for a logit of `largest`.
  CONCLAVE_HOST_DEVICE float Score(int expert, float largest) const {
    return is_softmax() ? expf(logits[expert] - largest) : OwnScore(logits[expert]);
  }

  // Under softmax the logit stands in for the score, since it gives the same order. Never NaN.
  CONCLAVE_HOST_DEVICE float SelectionScore(int expert) const {
    float selection_score = is_softmax() ? logits[expert] : OwnScore(logits[expert]);
    if (bias != nullptr) selection_score += bias[expert];
    return fmaxf(selection_score, kLeast);
  }

  CONCLAVE_HOST_DEVICE float GroupSelectionScore(int group) const {
    float best = kLeast;
    float second = kLeast;
    for (int expert = group * group_size(); expert < (group + 1) * group_size(); ++expert) {
      const float selection_score = SelectionScore(expert);
      second = fmaxf(second, fminf(best, selection_score));
      best = fmaxf(best, selection_score);
    }
    return is_softmax() ? best : fmaxf(best + second, kLeast);
  }

  // `total` is the sum of the chosen scores if the rule renormalises, and else of all scores.
  constexpr float Weight(float score, float total) const {
    // Every score but a softmax may be zero.
    constexpr float kLeastTotal = 1e-20F;
    return rule.scale * (is_softmax() || rule.renormalizes ? score / (total + kLeastTotal) : score);
  }

  // For the scores that ignore the other experts.
  CONCLAVE_HOST_DEVICE float OwnScore(float logit) const {
    if (rule.score == ExpertScore::kSigmoid) return Sigmoid(logit);
    return sqrtf(Softplus(logit));
  }
};

}  // namespace conclave::kernels
