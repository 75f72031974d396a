// Multiplies activations by packed weights. A task is one strip of panels by one block of rows.
#include <algorithm>
#include <vector>

#include "kernels/cpu/multiply_job.h"
#include "kernels/cpu/operations.h"
#include "kernels/cpu/scratch.h"
#include "kernels/gelu.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/multiply/multiply.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/multiply/code_multiply-inl.h"
#include "kernels/cpu/multiply/integer_multiply-inl.h"
#include "kernels/cpu/multiply/panels-inl.h"
#include "kernels/cpu/multiply/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int kStripPanels = 4;
constexpr int kStripOutputs = kStripPanels * kPanelRows;
// Few enough rows to stay in the second-level cache while the panels of a strip pass over them.
constexpr int kBlockRows = 8 * kMaxTileRows;

int CountBlocks(const MultiplyJob& job) {
  return DivideRoundingUp(job.projection.out.count, kBlockRows);
}

ThreadPool::JobSize MeasureJob(const MultiplyJob& job) {
  const Rows& out = job.projection.out;
  return {.tasks = CountBlocks(job) * DivideRoundingUp(out.width, kStripOutputs),
          .cost = int64_t{out.count} * out.width * job.in.width};
}

// Points `rounded` at the rows in the order of a permuted matrix's columns, which no other matrix
// shares. They last until the thread's next call.
void RoundInOrder(std::span<const float*> rows, const Matrix& matrix,
                  const RoundedBlock** rounded) {
  thread_local std::vector<RoundedBlock> copies;
  const size_t blocks = matrix.format.columns / kRoundedColumns;
  const std::span<RoundedBlock> room = Room(copies, rows.size() * blocks);
  ArrangeInputs(rows, InputOrderOf(matrix), matrix.format.columns);
  for (size_t row = 0; row < rows.size(); ++row) {
    RoundRow(rows[row], room.subspan(row * blocks, blocks));
    rounded[row] = &room[row * blocks];
  }
}

void MultiplyCodeStrip(const MultiplyJob& job, const Matrix& matrix, int strip, Range block,
                       std::span<const float*> rows, float* sums) {
  constexpr int kPanels = kStripOutputs / kCodePanelRows;
  const int all_panels = DivideRoundingUp(matrix.format.rows, kCodePanelRows);
  const Range panels{strip * kPanels, std::min((strip + 1) * kPanels, all_panels)};
  if (job.rounded == nullptr || !TakesRoundedInputs(matrix)) {
    return MultiplyCodes(matrix, panels, rows, sums, kStripOutputs);
  }
  const RoundedBlock* rounded[kBlockRows];
  if (matrix.format.group.is_permuted) {
    RoundInOrder(rows, matrix, rounded);
  } else {
    const ptrdiff_t blocks = job.in.width / kRoundedColumns;
    for (int row = block.begin; row < block.end; ++row) {
      rounded[row - block.begin] = job.rounded + job.source_of(row) * blocks;
    }
  }
  MultiplyIntegers(matrix, panels, {rounded, rows.size()}, sums, kStripOutputs);
}

void MultiplyStrip(const MultiplyJob& job, const Matrix& matrix, int strip, Range block,
                   float* sums) {
  const float* inputs[kBlockRows];
  for (int row = block.begin; row < block.end; ++row) {
    inputs[row - block.begin] = job.in.row(job.source_of(row));
  }
  const std::span<const float*> rows(inputs, block.end - block.begin);
  if (matrix.format.is_quantized()) return MultiplyCodeStrip(job, matrix, strip, block, rows, sums);

  const int first_panel = strip * kStripPanels;
  const int panels_left = DivideRoundingUp(matrix.format.rows, kPanelRows) - first_panel;
  const Product product{.rows = rows,
                        .groups = {0, std::min(panels_left, kStripPanels)},
                        .steps = {0, matrix.format.columns},
                        .sums = sums,
                        .stride = kStripOutputs};
  WithPanels(matrix, first_panel, [&](const auto& panels) HWY_ATTR { Multiply(panels, product); });
}

HWY_INLINE Vector Activate(Activation activation, Vector x) {
  Vector logit = x;
  if (activation == Activation::kGeluTanh) {
    logit = hn::Mul(x, hn::MulAdd(hn::Mul(x, x), Splat(kGeluCubic), Splat(kGeluLinear)));
  } else if (activation == Activation::kOffsetSwiglu) {
    logit = hn::Mul(x, Splat(kOffsetSwigluLinear));
  }
  return TimesSigmoid(x, logit);
}

// Comparisons keep NaN, which a minimum need not.
HWY_INLINE Vector Gate(const GatedMatrix& gated, Vector gate, Vector up) {
  if (gated.limit != 0) {
    const Vector limit = Splat(gated.limit);
    gate = hn::IfThenElse(hn::Gt(gate, limit), limit, gate);
    up = hn::IfThenElse(hn::Gt(hn::Abs(up), limit), hn::CopySign(limit, up), up);
  }
  if (gated.activation == Activation::kOffsetSwiglu) up = hn::Add(up, Splat(1));
  return hn::Mul(up, Activate(gated.activation, gate));
}

void FinishRow(const MultiplyJob& job, int row, int strip, float* sums, float* gates) {
  const Projection& projection = job.projection;
  const int first = strip * kStripOutputs;
  const int outputs = std::min(kStripOutputs, projection.out.width - first);
  float* out = projection.out.row(row) + first;
  for (int index = 0; job.gate_biases != nullptr && index < outputs; ++index) {
    const float* pair = job.gate_biases + ptrdiff_t{2} * (first + index);
    gates[index] += pair[0];
    sums[index] += pair[1];
  }
  for (int index = 0; index < outputs; index += kLanes) {
    const int left = outputs - index;
    Vector value = Load(sums + index);
    if (job.gated != nullptr) value = Gate(*job.gated, Load(gates + index), value);
    if (projection.bias != nullptr) {
      value = hn::Add(value, LoadUpTo(projection.bias + first + index, left));
    }
    value = hn::Mul(value, Splat(projection.scale));
    if (projection.accumulate) value = hn::Add(value, LoadUpTo(out + index, left));
    StoreUpTo(value, out + index, left);
  }
}

// Consecutive tasks share a strip, so its weights come from memory once.
void RunTask(const MultiplyJob& job, int task) {
  const int blocks = CountBlocks(job);
  const int strip = task / blocks;
  const auto first_row_of = [&](int64_t block) {
    return static_cast<int>(block * job.projection.out.count / blocks);
  };
  const Range block{first_row_of(task % blocks), first_row_of(task % blocks + 1)};

  HWY_ALIGN float sums[kBlockRows * kStripOutputs];
  HWY_ALIGN float gates[kBlockRows * kStripOutputs];
  if (job.gated != nullptr) MultiplyStrip(job, job.gated->gate, strip, block, gates);
  MultiplyStrip(job, job.projection.weight, strip, block, sums);
  for (int row = block.begin; row < block.end; ++row) {
    const int offset = (row - block.begin) * kStripOutputs;
    FinishRow(job, row, strip, sums + offset, gates + offset);
  }
}

}  // namespace
}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace conclave::kernels::cpu {
namespace {

HWY_EXPORT(MeasureJob);
HWY_EXPORT(RoundRow);
HWY_EXPORT(RunTask);

bool SuitsRounding(const MultiplyJob& job) {
  return SuitsRoundedInputs(job.projection.weight.format) ||
         (job.gated != nullptr && SuitsRoundedInputs(job.gated->gate.format));
}

const RoundedBlock* RoundRows(ThreadPool& pool, Rows in, std::vector<RoundedBlock>& storage) {
  const size_t blocks = in.width / kRoundedColumns;
  const std::span<RoundedBlock> rounded = Room(storage, in.count * blocks);
  pool.ForEach(in.count, in.width, [&](int row) {
    HWY_DYNAMIC_DISPATCH(RoundRow)(in.row(row), rounded.subspan(row * blocks, blocks));
  });
  return rounded.data();
}

Rows SlotsOf(int expert, ExpertGroups groups, Rows rows) {
  return rows.slice(groups.offsets[expert], groups.offsets[expert + 1] - groups.offsets[expert]);
}

}  // namespace

void CpuDevice::RunMultiplies(Rows in) {
  const bool rounds =
      activations_ == Activations::kRounded && std::ranges::any_of(multiplies_, SuitsRounding);
  const RoundedBlock* rounded = rounds ? RoundRows(pool_, in, rounded_) : nullptr;
  for (MultiplyJob& job : multiplies_) {
    job.in = in;
    job.rounded = rounded;
  }
  pool_.ForEachTask(
      static_cast<int>(multiplies_.size()),
      [&](int job) { return HWY_DYNAMIC_DISPATCH(MeasureJob)(multiplies_[job]); },
      [&](int job, int task) { HWY_DYNAMIC_DISPATCH(RunTask)(multiplies_[job], task); });
  multiplies_.clear();
}

void CpuDevice::Project(Rows in, std::span<const Projection> projections) {
  for (Projection projection : projections) {
    projection.out.count = in.count;
    multiplies_.push_back({.projection = projection});
  }
  RunMultiplies(in);
}

void CpuDevice::ProjectGated(Rows in, const GatedMatrix& weight, Rows out) {
  multiplies_.push_back(
      {.projection = {.weight = weight.up, .out = out.slice(0, in.count)}, .gated = &weight});
  RunMultiplies(in);
}

void CpuDevice::ProjectGatedGroups(Rows in, const GatedMatrix* table, ExpertGroups groups,
                                   Rows out) {
  multiplies_.reserve(groups.experts);
  for (int expert = 0; expert < groups.experts; ++expert) {
    const Rows slots = SlotsOf(expert, groups, out);
    if (slots.count == 0) continue;
    multiplies_.push_back({.source_rows = groups.source_rows + groups.offsets[expert],
                           .projection = {.weight = table[expert].up, .out = slots},
                           .gated = &table[expert],
                           .gate_biases = groups.BiasesOf(expert, 2 * out.width)});
  }
  RunMultiplies(in);
}

void CpuDevice::ProjectGroups(Rows in, const Matrix* table, ExpertGroups groups, Rows out) {
  multiplies_.reserve(groups.experts);
  for (int expert = 0; expert < groups.experts; ++expert) {
    const Rows slots = SlotsOf(expert, groups, out);
    if (slots.count == 0) continue;
    multiplies_.push_back(
        {.first_row = groups.offsets[expert],
         .projection = {table[expert], groups.BiasesOf(expert, out.width), slots}});
  }
  RunMultiplies(in.slice(0, groups.offsets[groups.experts]));
}

}  // namespace conclave::kernels::cpu
#endif
