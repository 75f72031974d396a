#include <cmath>

#include "base/status.h"
#include "kernels/self_check/probe.h"

namespace conclave::kernels::self_check {
namespace {

// The activations are exact in bfloat16, so only the order and rounding of the sums differ.
constexpr float kMultiplyTolerance = 0x1p-8F;
// A GPU may also round each quantized weight to bfloat16.
constexpr float kQuantizedTolerance = 0x1p-6F;

// Many of the products of GateInputs pass this, and many do not.
constexpr float kGateLimit = 0.5F;

struct Size {
  const char* kernel;  // which one CUDA picks
  int rows;            // with groups, of the busiest expert
  int outputs;
  int inputs;
  Grouping group = {};  // if the encoding is quantized
};

// With 448 inputs, a sum has two segments, which take trips of every length. The tiled kernel gives
// each segment a block in a small dense multiply, and takes them in turn in a grouped one.
constexpr Size kSizes[] = {{"streamed kernel", 1, 20, 448},
                           {"streamed kernel", 11, 20, 448},
                           {"tiled kernel", 50, 36, 448}};
constexpr Size kUnalignedSize{
    "streamed kernel for unaligned rows", 3, 19, 77, {1, 16, ScaleType::kFloat8, true}};
constexpr Size kCublasSize{"cuBLASLt where it is used", 129, 128, 256};
constexpr Grouping kPermuted{1, 64, ScaleType::kFloat16, true, true};

// One for each of a GPU's ways to decode the checkpoints that have this encoding.
std::vector<Grouping> UsualGroups(Encoding encoding) {
  if (encoding == Encoding::kTable4) return {kMxfp4, kNvfp4, {1, 64}};
  if (encoding == Encoding::kFloat8) return {{16, 128}, {32, 32, ScaleType::kExponent}};
  return {{1, 32, ScaleType::kBfloat16, true}};
}

Matrix RandomMatrix(Probe& probe, Encoding encoding, int outputs, int inputs, Grouping group) {
  if (encoding != Encoding::kInt4 && encoding != Encoding::kInt8) group.has_zero_points = false;
  return probe.RandomMatrix(
      {encoding, outputs, inputs, IsQuantized(encoding) ? group : Grouping{}});
}

// Only the tolerance for quantized weights leaves room to round the outputs.
Rows Outputs(Probe& probe, Encoding weights, int count, int width) {
  return IsQuantized(weights) ? probe.RandomActivations(count, width)
                              : probe.RandomRows(count, width);
}

void RunEmbed(Probe& probe, Encoding encoding) {
  const Rows out = probe.RandomRows(3, 300);
  probe.Run(&Device::Embed, RandomMatrix(probe, encoding, 7, out.width, kPermuted),
            probe.Upload<int32_t>({6, 0, 3}), 2, out);
  probe.Observe(out);
}

void RunProject(Probe& probe, Encoding encoding, Size size) {
  constexpr int kFewOutputs = 4;
  const Projection projections[] = {
      {.weight = RandomMatrix(probe, encoding, size.outputs, size.inputs, size.group),
       .out = Outputs(probe, encoding, size.rows, size.outputs)},
      {.weight = RandomMatrix(probe, encoding, kFewOutputs, size.inputs, size.group),
       .bias = probe.Upload(probe.FineValues(kFewOutputs, 4)),
       .out = probe.RandomRows(size.rows, kFewOutputs),
       .scale = 0.5F,
       .accumulate = true}};
  probe.Run(&Device::Project, probe.RandomActivations(size.rows, size.inputs), projections);
  for (const Projection& projection : projections) probe.Observe(projection.out);
}

GatedMatrix RandomGatedMatrix(Probe& probe, Encoding encoding, Size size) {
  return {RandomMatrix(probe, encoding, size.outputs, size.inputs, size.group),
          RandomMatrix(probe, encoding, size.outputs, size.inputs, kPermuted)};
}

// Small, since the activations differ only where the gate is near zero.
Rows GateInputs(Probe& probe, int count, int width) {
  std::vector<float> values = probe.CoarseValues(static_cast<size_t>(count) * width);
  for (float& value : values) value /= 8;
  return probe.NarrowRows(values, width);
}

void RunProjectGated(Probe& probe, Encoding encoding, Size size) {
  GatedMatrix weight = RandomGatedMatrix(probe, encoding, size);
  for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
    weight.activation = activation;
    weight.limit = activation == Activation::kSilu ? 0 : kGateLimit;
    const Rows out = Outputs(probe, encoding, size.rows, size.outputs);
    probe.Run(&Device::ProjectGated, GateInputs(probe, size.rows, size.inputs), weight, out);
    probe.Observe(out);
  }
}

// The middle one of three experts is idle, and the last slot is unused.
void RunGroups(Probe& probe, Encoding encoding, Size size, bool gated) {
  const int capacity = size.rows + 3;
  std::vector<int32_t> source_rows(capacity);
  for (int32_t& row : source_rows) row = probe.RandomBelow(capacity);
  ExpertGroups groups{3, probe.Upload<int32_t>({0, 2, 2, 2 + size.rows}),
                      probe.Upload(source_rows)};
  groups.biases = probe.Upload(probe.FineValues(size_t{6} * size.outputs, 0.5F));
  GatedMatrix first = RandomGatedMatrix(probe, encoding, size);
  first.activation = Activation::kOffsetSwiglu;
  const Rows in = GateInputs(probe, capacity, size.inputs);
  const Rows out = Outputs(probe, encoding, capacity, size.outputs);
  if (gated) {
    // Its halves are stored alike, so they are summed in one pass.
    const GatedMatrix last{RandomMatrix(probe, encoding, size.outputs, size.inputs, size.group),
                           first.gate, Activation::kGeluTanh, kGateLimit};
    probe.Run(&Device::ProjectGatedGroups, in, probe.Upload<GatedMatrix>({first, {}, last}), groups,
              out);
  } else {
    probe.Run(&Device::ProjectGroups, in, probe.Upload<Matrix>({first.up, {}, first.gate}), groups,
              out);
  }
  probe.Observe(out);
}

// Five blocks of inputs leave padding among cuBLASLt's scales. The outputs end in part of a third
// block, which leaves half of one of CUTLASS's clusters idle.
constexpr int kBlock = 128;
constexpr int kBlockInputs = 5 * kBlock;
constexpr int kBlockOutputs = 2 * kBlock + 16;

Matrix BlockMatrix(Probe& probe, ScaleType scale_type, int outputs = kBlockOutputs) {
  return probe.RandomMatrix(
      {Encoding::kFloat8, outputs, kBlockInputs, {kBlock, kBlock, scale_type}});
}

// Each block is integers up to 14 times a power of two of its own. E4M3 ends at 14 * 32, so those
// are codes under the scale that the block calls for.
Rows BlockInputs(Probe& probe, int count) {
  std::vector<float> values;
  for (int block = 0; block < count * kBlockInputs / kBlock; ++block) {
    const float unit = std::ldexp(1.0F, -5 - probe.RandomBelow(4));
    values.push_back(14 * unit);
    for (int column = 1; column < kBlock; ++column) {
      values.push_back(static_cast<float>(probe.RandomBelow(29) - 14) * unit);
    }
  }
  return probe.NarrowRows(values, kBlockInputs);
}

void RunBlockDense(Probe& probe, bool gated) {
  constexpr int kRows = kBlock + 19;
  const Rows in = BlockInputs(probe, kRows);
  const Projection projections[] = {{.weight = BlockMatrix(probe, ScaleType::kFloat32),
                                     .out = probe.RandomActivations(kRows, kBlockOutputs)},
                                    {.weight = BlockMatrix(probe, ScaleType::kBfloat16, 16),
                                     .bias = probe.Upload(probe.FineValues(16, 4)),
                                     .out = probe.RandomRows(kRows, 16),
                                     .scale = 0.5F,
                                     .accumulate = true}};
  if (gated) {
    probe.Run(&Device::ProjectGated, in,
              {BlockMatrix(probe, ScaleType::kExponent), projections[0].weight},
              projections[0].out);
  } else {
    probe.Run(&Device::Project, in, projections);
  }
  for (const Projection& projection : projections) probe.Observe(projection.out);
}

// Two of four experts are idle, one has more than a tile of rows, and the last slot is unused.
void RunBlockGroups(Probe& probe, bool gated) {
  constexpr int kCapacity = kBlock + 7;
  std::vector<int32_t> source_rows(kCapacity);
  for (int32_t& row : source_rows) row = probe.RandomBelow(kCapacity);
  const ExpertGroups groups{.experts = 4,
                            .offsets = probe.Upload<int32_t>({0, 0, 3, 3, kCapacity - 1}),
                            .source_rows = probe.Upload(source_rows),
                            .held = {ExpertFormat::kBlockFloat8, 2},
                            // Experts of few rows are not the library's.
                            .absent_assignments = 4 * kBlock};
  const Matrix first = BlockMatrix(probe, ScaleType::kFloat32);
  const Matrix second = BlockMatrix(probe, ScaleType::kExponent);
  const Rows in = BlockInputs(probe, kCapacity);
  const Rows out = probe.RandomActivations(kCapacity, kBlockOutputs);
  if (gated) {
    const std::vector<GatedMatrix> table{{}, {first, second}, {}, {second, first}};
    probe.Run(&Device::ProjectGatedGroups, in, probe.Upload(table), groups, out);
  } else {
    probe.Run(&Device::ProjectGroups, in, probe.Upload<Matrix>({{}, second, {}, first}), groups,
              out);
  }
  probe.Observe(out);
}

}  // namespace

std::vector<Case> BlockFloat8Cases(MultiplyKind kind) {
  const bool grouped = kind == MultiplyKind::kGrouped;
  std::vector<Case> cases;
  for (const bool gated : {false, true}) {
    cases.push_back({fmt::format("Project{}{}", gated ? "Gated" : "", grouped ? "Groups" : ""),
                     kQuantizedTolerance, [=](Probe& probe) {
                       (grouped ? RunBlockGroups : RunBlockDense)(probe, gated);
                     }});
  }
  return cases;
}

void AddMultiplyCases(Encoding encoding, std::vector<Case>& cases) {
  const auto add = [&](const char* operation, Size size, auto run, auto... options) {
    cases.push_back({fmt::format("{} ({} weights, {} rows, {})", operation, EncodingName(encoding),
                                 size.rows, size.kernel),
                     IsQuantized(encoding) ? kQuantizedTolerance : kMultiplyTolerance,
                     [=](Probe& probe) { run(probe, encoding, size, options...); }});
  };
  cases.push_back({fmt::format("Embed ({} weights)", EncodingName(encoding)), 0,
                   [=](Probe& probe) { RunEmbed(probe, encoding); }});
  std::vector<Size> sizes{kUnalignedSize};
  for (const Grouping group : UsualGroups(encoding)) {
    for (const Size size : kSizes) sizes.emplace_back(size).group = group;
  }
  for (const Size size : sizes) {
    add("Project", size, RunProject);
    add("ProjectGated", size, RunProjectGated);
    add("ProjectGroups", size, RunGroups, false);
    add("ProjectGatedGroups", size, RunGroups, true);
  }
  if (encoding == Encoding::kBfloat16) {
    add("Project", kCublasSize, RunProject);
    add("ProjectGated", kCublasSize, RunProjectGated);
  }
}

}  // namespace conclave::kernels::self_check
