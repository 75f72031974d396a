#include "kernels/cuda/trial/trial_jobs.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "base/arithmetic.h"
#include "kernels/block_float8.h"
#include "kernels/cuda/libraries/library_uses.h"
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

// Both of the experts' multiplies, which have a kernel each. A library gains the least where there
// are few rows, so there are not many more than it takes.
TrialJob ExpertsJob(MatrixFormat stored, int multiprocessors, Probe& probe) {
  const int experts = std::max(multiprocessors / 16, 2);
  const int width = WidthFor(multiprocessors);
  const int hidden_width = RoundUp(width / 2, kScaleBlock);
  const auto format = [&](int outputs, int inputs) {
    return MatrixFormat{stored.encoding, outputs, inputs, stored.group};
  };
  const ExpertFormat kind = ExpertFormatOf(format(width, hidden_width));
  const int rows_each = std::max(2 * multiprocessors, LibraryFor(kind)->rows + 6);
  std::vector<GatedMatrix> firsts;
  std::vector<Matrix> seconds;
  std::vector<int32_t> offsets{0};
  for (int expert = 0; expert < experts; ++expert) {
    firsts.push_back({probe.RandomMatrix(format(hidden_width, width)),
                      probe.RandomMatrix(format(hidden_width, width))});
    seconds.push_back(probe.RandomMatrix(format(width, hidden_width)));
    offsets.push_back(offsets.back() + rows_each + (expert % 2 == 0 ? 37 : -37));
  }
  // One more is idle.
  firsts.push_back(firsts.back());
  seconds.push_back(seconds.back());
  offsets.push_back(offsets.back());
  std::vector<int32_t> source_rows(offsets.back());
  std::iota(source_rows.rbegin(), source_rows.rend(), 0);
  const ExpertGroups groups{.experts = experts + 1,
                            .offsets = probe.Upload(offsets),
                            .source_rows = probe.Upload(source_rows),
                            .held = {kind, experts + 1},
                            .absent_assignments = rows_each};
  const Rows in = probe.RandomActivations(offsets.back(), width);
  const Rows hidden = probe.RandomActivations(in.count, hidden_width);
  const Rows out = probe.RandomActivations(in.count, width);
  const auto queue = [=, &probe, first = probe.Upload(firsts), second = probe.Upload(seconds)] {
    probe.Run(&Device::ProjectGatedGroups, in, first, groups, hidden);
    probe.Run(&Device::ProjectGroups, hidden, second, groups, out);
  };
  return {queue, out, MultipliesInFloat8(kind) ? kFloat8Tolerance : TrialJob::kUsualTolerance};
}

// A row that decodes, and then a chunk that follows some context and fills no tile.
ChunkedStep StepFor(int multiprocessors, Probe& probe) {
  const int earlier = 8 * multiprocessors + 3;
  return {probe, {{earlier, 1}, {earlier, std::max(8 * multiprocessors, kLeastChunkRows) + 5}}};
}

// Contexts of unlike lengths, some of which are cut, and some with a draft.
ChunkedStep DecodeStepFor(int sequences, int spacing, Probe& probe) {
  std::vector<ChunkedStep::Part> parts(sequences);
  for (int index = 0; index < sequences; ++index) {
    parts[index] = {2 * 64 + 11 + index * spacing, 1 + index % 2};
  }
  return {probe, parts};
}

// Its window cuts the longest contexts.
TrialJob GqaDecodeJob(Encoding cache, int multiprocessors, Probe& probe) {
  const int sequences = std::max(multiprocessors / 2, 3);
  const int kv_heads = std::max(multiprocessors / 32, 1);
  constexpr int kSpacing = 37;
  return GqaJob(probe, DecodeStepFor(sequences, kSpacing, probe),
                {8 * kv_heads, kv_heads, kGqaHeadSize, 100 + (sequences - 1) * kSpacing}, cache);
}

TrialJob MlaDecodeJob(Encoding cache, int multiprocessors, Probe& probe) {
  return MlaJob(probe, DecodeStepFor(std::max(multiprocessors / 4, 1), multiprocessors, probe),
                {std::clamp(multiprocessors * 2, 34, 128), kMlaLatentSize, cache});
}

}  // namespace

TrialJob MakeTrialJob(Library library, int multiprocessors, Probe& probe) {
  switch (library) {
    case Library::kDense:
    case Library::kFloat8Dense:
      return DenseJob(library == Library::kFloat8Dense, multiprocessors, probe);
    case Library::kBfloat16Experts:
    case Library::kFloat8Experts:
      return ExpertsJob(FormatOf(library == Library::kFloat8Experts, 0, 0), multiprocessors, probe);
    case Library::kMxfp4Experts:
      return ExpertsJob({.encoding = Encoding::kTable4, .group = self_check::kMxfp4},
                        multiprocessors, probe);
    case Library::kFourBitExperts:
      return ExpertsJob({.encoding = Encoding::kInt4, .group = {1, 128, ScaleType::kFloat16, true}},
                        multiprocessors, probe);
    case Library::kGqaDecode:
      return GqaDecodeJob(Encoding::kBfloat16, multiprocessors, probe);
    case Library::kFloat8GqaDecode:
      return GqaDecodeJob(Encoding::kFloat8, multiprocessors, probe);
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
      return MlaDecodeJob(Encoding::kBfloat16, multiprocessors, probe);
    case Library::kFloat8MlaDecode:
      return MlaDecodeJob(Encoding::kFloat8, multiprocessors, probe);
  }
  return {};
}

}  // namespace conclave::kernels::cuda
