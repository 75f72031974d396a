// Slow, obvious versions of the device's operations, in double precision.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/matrix_format.h"
#include "kernels/operands.h"
#include "kernels/sampling_operations.h"
#include "tests/decoded_matrix.h"

namespace conclave::kernels::reference {

// The largest relative error of one float32 rounding.
inline constexpr double kRounding = 0x1p-24;

// An exact result, and how far float32 arithmetic on the same inputs may stray from it.
struct Expected {
  double value = 0;
  double tolerance = 0;
};

// The relative error of a chain of so many roundings.
inline double Roundings(size_t count) { return static_cast<double>(count) * kRounding; }

using Floats = std::span<const float>;

float RoundTo(Encoding encoding, float value);
HostMatrix Encode(MatrixFormat format, Floats values);

Expected Dot(Floats a, Floats b);
// A quantized weight is first rounded to `dequantized`.
std::vector<Expected> Project(const HostMatrix& weight, Floats in, Encoding dequantized);
// activation(gates) * ups.
std::vector<Expected> Gate(Activation activation, const std::vector<Expected>& gates,
                           std::vector<Expected> ups);

std::vector<Expected> RmsNorm(Floats in, Floats weight, float epsilon);
// `factors` holds the cosines, then the sines.
std::vector<Expected> Rotate(std::vector<Expected> head, Floats factors, RotaryPairing pairing);
// One query head, over exactly the keys and values that it sees. Unless `operands` is
// float32, tensor cores compute it from the query and the softmax's weights in that encoding.
std::vector<Expected> Attend(Floats query, const std::vector<Floats>& keys,
                             const std::vector<Floats>& values, float score_scale,
                             Encoding operands, float sink = -INFINITY);

// Largest first, and among equals the lowest index first.
std::vector<int32_t> Ranking(Floats values);
std::vector<double> LogSoftmax(Floats logits, double temperature = 1);

// Of an expert, unless the score is a softmax.
double OwnScore(ExpertScore score, double logit);

struct Choice {
  std::vector<int32_t> experts;
  std::vector<Expected> weights;
};
// `bias` may be empty.
Choice Route(Floats logits, RoutingRule rule, Floats bias, int per_row);

// What a sequence's edits come from.
struct History {
  std::vector<int32_t> prompt;
  std::vector<int32_t> output;
  std::vector<int32_t> banned;
  std::vector<std::pair<int32_t, float>> biases;
};
// It takes only the penalties' sizes from `edits`.
std::vector<float> ApplyEdits(Floats logits, const History& history, const LogitEdits& edits);
// The chance of each token, given logits that are already edited.
std::vector<double> SamplingDistribution(Floats logits, const SamplingRow& row);
// The token that the shared noise picks from a distribution.
int32_t Draw(std::span<const double> distribution, const SamplingRow& row);

}  // namespace conclave::kernels::reference
