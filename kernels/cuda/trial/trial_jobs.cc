#include "kernels/cuda/trial/trial_jobs.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/arithmetic.h"
#include "kernels/block_float8.h"
#include "kernels/cuda/trial/attention_jobs.h"

namespace conclave::kernels::cuda {
namespace {

using self_check::Probe;

// The library rounds activations to FP8, by up to 2^-4 each.
constexpr float kFloat8Tolerance = 0x1p-3F;

int WidthFor(int multiprocessors) { return RoundUp(std::max(32 * multiprocessors, 256), 128); }

MatrixFormat FormatOf(bool is_float8, int outputs, int inputs) {
  if (!is_float8) return {Encoding::kBfloat16, outputs, inputs};
  return {Encoding::kFloat8, outputs, inputs, {kScaleBlock, kScaleBlock}};
}

TrialJob DenseJob(bool is_float8, int multiprocessors, Probe& probe) {
  const int width = WidthFor(multiprocessors);
  const int rows = RoundUp(std::max(8 * multiprocessors, 144), 16);
  const Rows in = probe.RandomActivations(rows, width);
  const std::array projection{
      Projection{.weight = probe.RandomMatrix(FormatOf(is_float8, width, width)),
                 .out = probe.RandomActivations(rows, width)}};
  return {[=, &probe] { probe.Run(&Device::Project, in, projection); }, projection[0].out,
          is_float8 ? kFloat8Tolerance : TrialJob::kUsualTolerance};
}

TrialJob ExpertsJob(int multiprocessors, Probe& probe) {
  const int experts = std::max(multiprocessors / 8, 2);
  const int rows_each = std::max(2 * multiprocessors, 70);
  const int inputs = WidthFor(multiprocessors);
  const int outputs = RoundUp(inputs / 2, kScaleBlock);
  std::vector<Matrix> weights;
  std::vector<int32_t> offsets{0};
  for (int expert = 0; expert < experts; ++expert) {
    weights.push_back(probe.RandomMatrix(FormatOf(/*is_float8=*/true, outputs, inputs)));
    offsets.push_back(offsets.back() + rows_each);
  }
  const ExpertGroups groups{
      .experts = experts, .offsets = probe.Upload(offsets), .are_block_float8 = true};
  const Matrix* table = probe.Upload(weights);
  const Rows in = probe.RandomActivations(offsets.back(), inputs);
  const Rows out = probe.RandomActivations(in.count, outputs);
  return {[=, &probe] { probe.Run(&Device::ProjectGroups, in, table, groups, out); }, out,
          kFloat8Tolerance};
}

// A row that decodes, and then a chunk that follows some context and fills no tile.
ChunkedStep StepFor(int multiprocessors, Probe& probe) {
  const int earlier = 8 * multiprocessors + 3;
  return {probe, {{earlier, 1}, {earlier, std::max(8 * multiprocessors, kLeastChunkRows) + 5}}};
}

// Contexts of unlike lengths, some of which are cut, and some with a draft.
ChunkedStep DecodeStepFor(int multiprocessors, Probe& probe) {
  std::vector<ChunkedStep::Part> parts(std::max(multiprocessors / 4, 1));
  for (int index = 0; index < std::ssize(parts); ++index) {
    parts[index] = {2 * 64 + 11 + index * multiprocessors, 1 + index % 2};
  }
  return {probe, parts};
}

}  // namespace

TrialJob MakeTrialJob(Library library, int multiprocessors, Probe& probe) {
  switch (library) {
    case Library::kDense:
    case Library::kFloat8Dense:
      return DenseJob(library == Library::kFloat8Dense, multiprocessors, probe);
    case Library::kFloat8Experts:
      return ExpertsJob(multiprocessors, probe);
    case Library::kGqaPrefill: {
      const int kv_heads = std::max(multiprocessors / 32, 1);
      const int heads = kv_heads * std::clamp(multiprocessors / 2, 2, 8);
      return GqaJob(probe, StepFor(multiprocessors, probe), {heads, kv_heads, 128},
                    Encoding::kBfloat16);
    }
    case Library::kMlaPrefill:
      return MlaJob(probe, StepFor(multiprocessors, probe),
                    {.heads = std::clamp(multiprocessors / 4, 6, 32),
                     .latent_size = std::min(RoundUp(4 * multiprocessors, 64), 512)});
    case Library::kMlaDecode:
      return MlaJob(probe, DecodeStepFor(multiprocessors, probe),
                    {.heads = std::clamp(multiprocessors * 2, 34, 128), .latent_size = 512});
  }
  return {};
}

}  // namespace conclave::kernels::cuda
