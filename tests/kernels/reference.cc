#include "tests/kernels/reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#include "base/narrow_float.h"
#include "kernels/sampling_noise.h"

namespace conclave::kernels::reference {
namespace {

uint16_t Narrow(Encoding encoding, float value) {
  return encoding == Encoding::kBfloat16 ? FloatToBfloat16(value) : FloatToFloat16(value);
}

float Widen(Encoding encoding, uint16_t bits) {
  return encoding == Encoding::kBfloat16 ? Bfloat16ToFloat(bits) : Float16ToFloat(bits);
}

void Normalize(std::vector<double>& chances) {
  const double total = std::accumulate(chances.begin(), chances.end(), 0.0);
  for (double& chance : chances) chance /= total;
}

}  // namespace

float RoundTo(Encoding encoding, float value) {
  return encoding == Encoding::kFloat32 ? value : Widen(encoding, Narrow(encoding, value));
}

HostMatrix Encode(MatrixFormat format, Floats values) {
  HostMatrix matrix{format, std::vector<std::byte>(format.bytes())};
  for (size_t index = 0; index < values.size(); ++index) {
    if (format.encoding == Encoding::kFloat32) {
      std::memcpy(&matrix.values[4 * index], &values[index], 4);
    } else {
      const uint16_t bits = Narrow(format.encoding, values[index]);
      std::memcpy(&matrix.values[2 * index], &bits, 2);
    }
  }
  return matrix;
}

Expected Dot(Floats a, Floats b) {
  double sum = 0;
  double magnitude = 0;
  for (size_t index = 0; index < a.size(); ++index) {
    const double term = static_cast<double>(a[index]) * b[index];
    sum += term;
    magnitude += std::fabs(term);
  }
  return {sum, Roundings(a.size() + 1) * magnitude};
}

std::vector<Expected> Project(const HostMatrix& weight, Floats in, Encoding dequantized) {
  std::vector<Expected> out(weight.format.rows);
  for (int row = 0; row < weight.format.rows; ++row) {
    std::vector<float> values = DecodeRow(weight, row);
    if (weight.format.is_quantized()) {
      for (float& value : values) value = RoundTo(dequantized, value);
    }
    out[row] = Dot(values, in);
  }
  return out;
}

std::vector<Expected> Gate(Activation activation, const std::vector<Expected>& gates,
                           std::vector<Expected> ups) {
  for (size_t index = 0; index < ups.size(); ++index) {
    const double x = gates[index].value;
    double gate = x / (1 + std::exp(-x));
    // The slope of silu is below 1.1. Far into its negative tail it may be taken for zero.
    double error = 1.1 * gates[index].tolerance + Roundings(8) * std::fabs(gate) + 1e-24;
    if (activation == Activation::kGeluTanh) {
      gate = x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
      // The slope is below 1.13. The four roundings of the argument cost less than one of x.
      error = 1.13 * gates[index].tolerance + Roundings(8) * std::fabs(gate) +
              Roundings(1) * std::fabs(x);
    }
    const auto [value, tolerance] = ups[index];
    ups[index] = {gate * value,
                  error * (std::fabs(value) + tolerance) + std::fabs(gate) * tolerance};
  }
  return ups;
}

std::vector<Expected> RmsNorm(Floats in, Floats weight, float epsilon) {
  const double root = std::sqrt(Dot(in, in).value / static_cast<double>(in.size()) + epsilon);
  std::vector<Expected> out;
  for (size_t index = 0; index < in.size(); ++index) {
    const double value = in[index] / root * weight[index];
    out.push_back({value, Roundings(in.size() / 2 + 6) * std::fabs(value)});
  }
  return out;
}

std::vector<Expected> Rotate(std::vector<Expected> head, Floats factors, RotaryPairing pairing) {
  const size_t pairs = factors.size() / 2;
  for (size_t pair = 0; pair < pairs; ++pair) {
    const double cosine = factors[pair];
    const double sine = factors[pairs + pair];
    const bool halves = pairing == RotaryPairing::kHalves;
    Expected& first = head[halves ? pair : 2 * pair];
    Expected& second = head[halves ? pairs + pair : 2 * pair + 1];
    const Expected x = first;
    const Expected y = second;
    const double tolerance =
        std::hypot(cosine, sine) *
        (x.tolerance + y.tolerance + Roundings(2) * (std::fabs(x.value) + std::fabs(y.value)));
    first = {x.value * cosine - y.value * sine, tolerance};
    second = {x.value * sine + y.value * cosine, tolerance};
  }
  return head;
}

std::vector<Expected> Attend(Floats exact_query, const std::vector<Floats>& keys,
                             const std::vector<Floats>& values, float score_scale,
                             Encoding operands, float sink) {
  std::vector<float> query(exact_query.begin(), exact_query.end());
  for (float& value : query) value = RoundTo(operands, value);
  // Tensor cores truncate their sums, which costs twice a rounding.
  const double truncation = operands == Encoding::kFloat32 ? 1 : 2;
  std::vector<double> weights;
  double score_error = 0;
  for (const Floats key : keys) {
    const auto [value, tolerance] = Dot(query, key);
    weights.push_back(score_scale * value);
    score_error =
        std::max(score_error, score_scale * (tolerance + Roundings(3) * std::fabs(value)));
  }
  weights.push_back(sink);
  const double largest = std::ranges::max(weights);
  for (double& weight : weights) weight = std::exp(weight - largest);
  Normalize(weights);

  // The numerator and the denominator each carry the scores' error and that of their own sum.
  double relative_error = 2 * truncation * (score_error + Roundings(keys.size() + 4));
  // Only the numerator's weights are narrowed. Float16 is subnormal below 2^-14 of the largest.
  if (operands != Encoding::kFloat32) {
    relative_error += operands == Encoding::kBfloat16 ? 0x1p-8 : 0x1p-11;
  }
  const double underflow = operands == Encoding::kFloat16 ? 0x1p-25 * std::ranges::max(weights) : 0;
  std::vector<Expected> out(query.size());
  for (size_t position = 0; position < keys.size(); ++position) {
    for (size_t channel = 0; channel < out.size(); ++channel) {
      const double value = values[position][channel];
      out[channel].value += weights[position] * value;
      out[channel].tolerance += (relative_error * weights[position] + underflow) * std::fabs(value);
    }
  }
  return out;
}

std::vector<int32_t> Ranking(Floats values) {
  std::vector<int32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, [&](int32_t a, int32_t b) {
    return values[a] == values[b] ? a < b : values[a] > values[b];
  });
  return order;
}

std::vector<double> LogSoftmax(Floats logits, double temperature) {
  const double largest = std::ranges::max(logits);
  std::vector<double> out;
  double total = 0;
  for (const float logit : logits) {
    out.push_back((logit - largest) / temperature);
    total += std::exp(out.back());
  }
  for (double& value : out) value -= std::log(total);
  return out;
}

double OwnScore(ExpertScore score, double logit) {
  return score == ExpertScore::kSigmoid ? 1 / (1 + std::exp(-logit))
                                        : std::sqrt(std::log1p(std::exp(logit)));
}

Choice Route(Floats logits, RoutingRule rule, Floats bias, int per_row) {
  const bool is_softmax = rule.score == ExpertScore::kSoftmax;
  std::vector<double> scores = LogSoftmax(logits);
  std::vector<float> selection_scores;
  for (size_t expert = 0; expert < scores.size(); ++expert) {
    const double logit = logits[expert];
    scores[expert] = is_softmax ? std::exp(scores[expert]) : OwnScore(rule.score, logit);
    selection_scores.push_back(
        static_cast<float>(scores[expert] + (bias.empty() ? 0 : bias[expert])));
  }

  const size_t size = selection_scores.size() / rule.groups;
  std::vector<float> group_selection_scores;
  for (size_t first = 0; first < selection_scores.size(); first += size) {
    const Floats group = Floats(selection_scores).subspan(first, size);
    const std::vector<int32_t> order = Ranking(group);
    group_selection_scores.push_back(group[order[0]] +
                                     (is_softmax || size == 1 ? 0 : group[order[1]]));
  }
  const std::vector<int32_t> groups = Ranking(group_selection_scores);
  for (const int32_t dropped : std::span(groups).subspan(rule.kept_groups)) {
    std::fill_n(&selection_scores[dropped * size], size, -INFINITY);
  }

  Choice choice{Ranking(selection_scores)};
  choice.experts.resize(per_row);
  double total = 0;
  for (const int32_t expert : choice.experts) total += scores[expert];
  for (const int32_t expert : choice.experts) {
    const double weight = rule.scale * scores[expert] / (rule.renormalizes ? total : 1);
    choice.weights.push_back({weight, weight * Roundings(logits.size() + 4)});
  }
  return choice;
}

std::vector<float> ApplyEdits(Floats logits, const History& history, const LogitEdits& edits) {
  std::vector<float> out(logits.begin(), logits.end());
  for (const auto& [token, bias] : history.biases) out[token] += bias;
  for (int32_t token = 0; token < std::ssize(out); ++token) {
    float& logit = out[token];
    const auto times = static_cast<float>(std::ranges::count(history.output, token));
    if (times > 0 || std::ranges::count(history.prompt, token) > 0) {
      logit = logit > 0 ? logit / edits.repetition : logit * edits.repetition;
    }
    if (times > 0) logit -= edits.presence + times * edits.frequency;
  }
  for (const int32_t token : history.banned) out[token] = -std::numeric_limits<float>::infinity();
  return out;
}

std::vector<double> SamplingDistribution(Floats logits, const SamplingRow& row) {
  const std::vector<int32_t> order = Ranking(logits);
  std::vector<double> chances = LogSoftmax(logits, row.temperature);
  for (double& chance : chances) chance = std::exp(chance);
  const auto keep_through = [&](size_t rank) {
    for (size_t token = 0; token < chances.size(); ++token) {
      if (logits[token] < logits[order[rank]]) chances[token] = 0;
    }
    Normalize(chances);
  };

  const double least = row.min_p * chances[order[0]];
  std::ranges::replace_if(chances, [&](double chance) { return chance < least; }, 0.0);
  keep_through((row.top_k > 0 ? std::min<size_t>(row.top_k, order.size()) : order.size()) - 1);
  if (row.top_p < 1) {
    size_t rank = 0;
    for (double kept = chances[order[0]]; kept < row.top_p;) kept += chances[order[++rank]];
    keep_through(rank);
  }
  return chances;
}

int32_t Draw(std::span<const double> distribution, const SamplingRow& row) {
  std::vector<double> scores;
  for (const double chance : distribution) {
    const auto token = static_cast<int32_t>(scores.size());
    scores.push_back(std::log(chance) +
                     GumbelNoise(UniformNoise(NoiseKey(row.seed, row.position), token)));
  }
  return static_cast<int32_t>(std::ranges::max_element(scores) - scores.begin());
}

}  // namespace conclave::kernels::reference
