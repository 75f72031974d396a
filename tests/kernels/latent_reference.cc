#include "tests/kernels/latent_reference.h"

#include <algorithm>
#include <cmath>

namespace conclave::kernels::reference {
namespace {

constexpr double kLargestCode = 448;

bool IsCode(LatentRowFormat format, int channel) {
  return format.encoding == Encoding::kFloat8 && channel < format.width - format.wide_channels;
}

Encoding PlainEncoding(LatentRowFormat format) {
  return format.encoding == Encoding::kFloat8 ? Encoding::kBfloat16 : format.encoding;
}

// E4M3 has three bits after the point, and is subnormal below 2^-6.
void RoundCodes(std::span<float> run) {
  double scale = 0x1p-108;
  for (const float value : run) {
    while (std::fabs(value) > kLargestCode * scale) scale *= 2;
  }
  for (float& value : run) {
    const double step = std::ldexp(scale, std::max(std::ilogb(value / scale), -6) - 3);
    value = static_cast<float>(std::nearbyint(value / step) * step);
  }
}

// For an input that is itself inexact. The root's error is at most the largest of the input's.
void Normalize(std::span<Expected> values, Norm norm) {
  double squares = 0;
  double error = 0;
  for (const auto [value, tolerance] : values) {
    squares += value * value;
    error = std::max(error, tolerance);
  }
  const double root = std::sqrt(squares / static_cast<double>(values.size()) + norm.epsilon);
  const double relative_error = error / root + Roundings(values.size() / 2 + 6);
  for (size_t index = 0; index < values.size(); ++index) {
    const double factor = (norm.weight != nullptr ? norm.weight[index] : 1) / root;
    auto& [value, tolerance] = values[index];
    tolerance = std::fabs(factor) * (tolerance + relative_error * std::fabs(value));
    value *= factor;
  }
}

void RotateTail(std::vector<Expected>& head, Floats factors, RotaryPairing pairing) {
  const auto tail = head.end() - std::ssize(factors);
  std::ranges::copy(Rotate({tail, head.end()}, factors, pairing), tail);
}

Expected Pool(Floats values, Floats gates) {
  const std::vector<double> log_weights = LogSoftmax(gates);
  Expected sum;
  for (size_t slot = 0; slot < values.size(); ++slot) {
    const double term = std::exp(log_weights[slot]) * values[slot];
    sum.value += term;
    // A gate's distance from the largest is rounded before it becomes an exponent.
    sum.tolerance +=
        (Roundings(2 * values.size() + 8) - Roundings(2) * log_weights[slot]) * std::fabs(term);
  }
  return sum;
}

double Sigmoid(double logit) { return OwnScore(ExpertScore::kSigmoid, logit); }

std::vector<double> Sinkhorn(std::vector<double> mix, const HyperConnection& connection) {
  const int n = connection.streams;
  const auto divide = [&](bool by_rows, double epsilon) {
    const auto line = [&](int index) { return by_rows ? index / n : index % n; };
    std::vector<double> sums(n);
    for (int index = 0; index < n * n; ++index) sums[line(index)] += mix[index];
    for (int index = 0; index < n * n; ++index) mix[index] /= sums[line(index)] + epsilon;
  };
  for (double& value : mix) value = std::exp(value);
  divide(true, 0);
  for (double& value : mix) value += connection.epsilon;
  divide(false, connection.epsilon);
  for (int turn = 1; turn < connection.iterations; ++turn) {
    divide(true, connection.epsilon);
    divide(false, connection.epsilon);
  }
  return mix;
}

}  // namespace

std::vector<float> RoundLatents(LatentRowFormat format, Floats rows) {
  std::vector<float> out(rows.begin(), rows.end());
  for (size_t first = 0; first < out.size(); first += format.width) {
    for (int channel = 0; channel < format.width; ++channel) {
      float& value = out[first + channel];
      if (!IsCode(format, channel)) {
        value = RoundTo(PlainEncoding(format), value);
      } else if (channel % kLatentScaleChannels == 0) {
        const int left = format.width - format.wide_channels - channel;
        RoundCodes(std::span(&value, std::min(left, kLatentScaleChannels)));
      }
    }
  }
  return out;
}

std::vector<Expected> AllowForRounding(LatentRowFormat format, std::vector<Expected> row) {
  if (format.encoding == Encoding::kFloat32) return row;
  double largest = 0;
  for (const Expected channel : row) largest = std::max(largest, std::fabs(channel.value));
  for (int channel = 0; channel < format.width; ++channel) {
    auto& [value, tolerance] = row[channel];
    const double magnitude = std::fabs(value) + tolerance;
    if (IsCode(format, channel)) {
      tolerance += std::max(0x1p-4 * magnitude, 0x1p-10 * 2 * largest / kLargestCode);
    } else if (format.encoding == Encoding::kFloat16) {
      tolerance += std::max(0x1p-11 * magnitude, 0x1p-25);
    } else {
      tolerance += 0x1p-8 * magnitude;
    }
  }
  return row;
}

std::vector<Expected> NormAndRotateTail(Floats head, const TailRotation& rotation, Floats factors) {
  std::vector<Expected> out;
  for (const float value : head) out.push_back({value});
  Normalize(std::span(out).first(rotation.normed_channels), rotation.norm);
  std::vector<float> turn(factors.begin(), factors.end());
  for (float& sine : std::span(turn).last(turn.size() / 2)) sine *= rotation.is_inverse ? -1 : 1;
  RotateTail(out, turn, rotation.pairing);
  return out;
}

std::vector<Expected> CompressEntry(Floats values, Floats gates, int token_width,
                                    const Compressor& compressor, int entry) {
  const int ratio = compressor.entries.tokens_per_row;
  const int width = compressor.entries.format.width;
  std::vector<Expected> out;
  for (int channel = 0; channel < width; ++channel) {
    std::vector<float> slot_values;
    std::vector<float> slot_gates;
    const auto add_group = [&](int group, int column) {
      for (int member = 0; member < ratio; ++member) {
        const int index = (group * ratio + member) * token_width + column;
        slot_values.push_back(values[index]);
        slot_gates.push_back(gates[index] +
                             compressor.position_bias[member * token_width + column]);
      }
    };
    const bool overlaps = token_width == 2 * width;
    if (overlaps && entry > 0) add_group(entry - 1, channel);
    add_group(entry, overlaps ? width + channel : channel);
    out.push_back(Pool(slot_values, slot_gates));
  }
  Normalize(out, compressor.norm);

  const int pairs = compressor.rotary_pairs;
  std::vector<float> factors(2 * pairs);
  for (int pair = 0; pair < pairs; ++pair) {
    const double angle = static_cast<float>(entry * ratio) * compressor.inverse_frequencies[pair];
    factors[pair] = static_cast<float>(std::cos(angle));
    factors[pairs + pair] = static_cast<float>(std::sin(angle));
  }
  // The device's own factors may be a few roundings away.
  for (auto& [value, tolerance] : out) tolerance += Roundings(5) * std::fabs(value);
  RotateTail(out, factors, RotaryPairing::kInterleaved);
  return out;
}

std::vector<int32_t> SelectEntries(Floats query, Floats weights, Floats keys, int count) {
  const size_t width = query.size() / weights.size();
  std::vector<float> index_scores;
  for (size_t first = 0; first < keys.size(); first += width) {
    double index_score = 0;
    for (size_t head = 0; head < weights.size(); ++head) {
      const double score =
          Dot(query.subspan(head * width, width), keys.subspan(first, width)).value;
      index_score += weights[head] * std::max(0.0, score);
    }
    index_scores.push_back(static_cast<float>(index_score));
  }
  std::vector<int32_t> best = Ranking(index_scores);
  best.resize(std::min<size_t>(best.size(), count));
  std::ranges::sort(best);
  best.resize(count, kNoEntry);
  return best;
}

StreamReading ReadStreams(Floats streams, const HyperConnection& connection) {
  const int n = connection.streams;
  const size_t size = streams.size();
  const double root =
      std::sqrt(Dot(streams, streams).value / static_cast<double>(size) + connection.norm_epsilon);
  std::vector<double> logits;
  double error = 0;
  for (int index = 0; index < 2 * n + n * n; ++index) {
    const Expected product = Dot({connection.projection + index * size, size}, streams);
    const double factor = connection.scales[std::min(index / n, 2)] / root;
    logits.push_back(factor * product.value + connection.bases[index]);
    // The root errs by less than the product does.
    error = std::max(error, 2 * std::fabs(factor) * product.tolerance +
                                Roundings(8) * (1 + std::fabs(logits.back())));
  }

  // A sigmoid's relative error is at most its logit's absolute one.
  StreamReading reading{.out = std::vector<Expected>(size / n)};
  for (int stream = 0; stream < n; ++stream) {
    const double post = 2 * Sigmoid(logits[n + stream]);
    reading.returns.push_back({post, error * post});
    const double pre = Sigmoid(logits[stream]) + connection.epsilon;
    for (size_t channel = 0; channel < reading.out.size(); ++channel) {
      const double term = pre * streams[stream * reading.out.size() + channel];
      reading.out[channel].value += term;
      reading.out[channel].tolerance += (error + Roundings(n + 1)) * std::fabs(term);
    }
  }
  // A weight depends on the logits of its row and its column.
  const double mix_error = 2 * n * error + Roundings(2 * connection.iterations * (n + 2));
  for (const double weight : Sinkhorn({logits.begin() + 2 * n, logits.end()}, connection)) {
    reading.returns.push_back({weight, mix_error * weight});
  }
  return reading;
}

std::vector<Expected> WriteStreams(Floats in, Floats returns, Floats streams) {
  const size_t n = streams.size() / in.size();
  std::vector<Expected> out;
  for (size_t to = 0; to < n; ++to) {
    for (size_t channel = 0; channel < in.size(); ++channel) {
      std::vector<float> weights{returns[to]};
      std::vector<float> terms{in[channel]};
      for (size_t from = 0; from < n; ++from) {
        weights.push_back(returns[n + from * n + to]);
        terms.push_back(streams[from * in.size() + channel]);
      }
      out.push_back(Dot(weights, terms));
    }
  }
  return out;
}

}  // namespace conclave::kernels::reference
