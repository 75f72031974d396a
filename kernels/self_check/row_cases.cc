#include <numeric>

#include "kernels/self_check/probe.h"

namespace conclave::kernels::self_check {
namespace {

// For what rounds only to float32.
constexpr float kRowTolerance = 0x1p-12F;

// Each is more than one warp's share, and no multiple of a warp.
constexpr int kRows = 3;
constexpr int kWidth = 300;
constexpr int kExperts = 40;
constexpr int kChoices = 9;

Rows RandomLogits(Probe& probe, int count, int width) {
  return {probe.Upload(probe.FineValues(static_cast<size_t>(count) * width, 8)), count, width};
}

int32_t* UnwrittenIntegers(Probe& probe, size_t count) {
  return probe.Upload(std::vector<int32_t>(count, -2));
}

void RunGatherRows(Probe& probe) {
  const Rows out = probe.RandomActivations(kRows, kWidth);
  probe.Run(&Device::GatherRows, probe.RandomActivations(5, kWidth),
            probe.Upload<int32_t>({4, 0, 4}), out);
  probe.Observe(out);
}

void RunCopyBytes(Probe& probe) {
  constexpr size_t kWords = 2400;
  std::vector<int32_t> words(kWords);
  for (int32_t& word : words) word = probe.RandomBelow(1 << 30);
  const auto* from = reinterpret_cast<const std::byte*>(probe.Upload(words));
  int32_t* out = UnwrittenIntegers(probe, kWords);
  if (!probe.status().ok()) return;
  auto* to = reinterpret_cast<std::byte*>(out);
  // Aligned to 16 bytes, to 4, and not at all.
  const std::vector<ByteCopy> copies = {
      {from + 32, to, 4103}, {from + 4, to + 4200, 1002}, {from + 5001, to + 6000, 301}};
  probe.Run(&Device::CopyBytes, probe.Upload(copies), static_cast<int>(copies.size()));
  probe.Observe(out, kWords);
}

template <auto kOperation>
void RunNorm(Probe& probe) {
  const Norm norm{probe.Upload(probe.FineValues(kWidth)), 1e-6F};
  const Rows out = probe.RandomActivations(kRows, kWidth);
  probe.Run(kOperation, probe.RandomActivations(kRows, kWidth), norm, out);
  probe.Observe(out);
}

void RunRoute(Probe& probe) {
  constexpr RoutingRule kGrouped{ExpertScore::kSigmoid, true, 2.5F, 5, 2};
  constexpr RoutingRule kByToken{ExpertScore::kRootOfSoftplus, true, 1.5F};
  std::vector<int32_t> table(kRows * kChoices);
  for (int32_t& expert : table) expert = probe.RandomBelow(kExperts);
  for (const RoutingRule rule :
       {RoutingRule{}, RoutingRule{.renormalizes = true}, kGrouped, kByToken}) {
    const float* bias =
        rule.score == ExpertScore::kSigmoid ? probe.Upload(probe.FineValues(kExperts)) : nullptr;
    const Rows weights = probe.RandomRows(kRows, kChoices);
    Routing routing{UnwrittenIntegers(probe, kRows * kChoices), weights.floats(), kChoices,
                    probe.Upload<int32_t>({kRows - 1})};
    if (rule.score == kByToken.score) {
      routing.table = probe.Upload(table);
      routing.tokens = probe.Upload<int32_t>({2, 0, 1});
    }
    if (rule.renormalizes) routing.expert_scales = probe.Upload(probe.FineValues(kExperts));
    probe.Run(&Device::Route, RandomLogits(probe, kRows, kExperts), rule, bias, routing);
    probe.Observe(routing.experts, kRows * kChoices);
    probe.Observe(weights);
  }
}

void RunGroupByExpert(Probe& probe) {
  constexpr int kManyRows = 31;
  constexpr int kFewExperts = 5;
  std::vector<int32_t> experts(kManyRows * kChoices);
  for (int32_t& expert : experts) expert = probe.RandomBelow(kFewExperts);
  experts[1] = kElsewhere;
  const ExpertGroups groups{kFewExperts, UnwrittenIntegers(probe, kFewExperts + 1),
                            UnwrittenIntegers(probe, experts.size()),
                            UnwrittenIntegers(probe, experts.size())};
  probe.Run(&Device::GroupByExpert, probe.Upload(experts), kManyRows, kChoices, groups);
  probe.Observe(groups.offsets, kFewExperts + 1);
  probe.Observe(groups.source_rows, experts.size() - 1);
  probe.Observe(groups.slots, experts.size());
}

void RunCombineExperts(Probe& probe) {
  std::vector<int32_t> slots(kRows * kChoices);
  std::iota(slots.rbegin(), slots.rend(), kElsewhere);
  const Routing routing{.weights = probe.RandomRows(kRows, kChoices).floats(), .per_row = kChoices};
  const Rows out = probe.RandomActivations(kRows, kWidth);
  probe.Run(&Device::CombineExperts, probe.RandomActivations(kRows * kChoices, kWidth),
            probe.Upload(slots), routing, 0.5F, out);
  probe.Observe(out);
}

// A GPU runs each of these in the kernel before it, if there are few rows.
void RunFollowers(Probe& probe) {
  constexpr int kFewRows = 2;
  constexpr int kInputs = 8;
  const Rows in = probe.RandomActivations(kFewRows, kInputs);
  const Rows residual = probe.RandomRows(kFewRows, kWidth);
  const Norm norm{probe.Upload(probe.FineValues(kWidth)), 1e-6F};
  const Rows normed = probe.RandomActivations(2 * kFewRows, kWidth);
  const Rows logits = RandomLogits(probe, kFewRows, kExperts);
  const Routing routing{UnwrittenIntegers(probe, kFewRows * kChoices),
                        probe.RandomRows(kFewRows, kChoices).floats(), kChoices};
  const ExpertGroups groups{kExperts, UnwrittenIntegers(probe, kExperts + 1),
                            UnwrittenIntegers(probe, kFewRows * kChoices),
                            UnwrittenIntegers(probe, kFewRows * kChoices)};
  const Rows outputs = probe.RandomActivations(kFewRows * kChoices, kWidth);
  const Projection projection[] = {
      {.weight = probe.RandomMatrix({Encoding::kBfloat16, kWidth, kInputs}),
       .out = residual,
       .accumulate = true}};

  probe.Run(&Device::Project, in, projection);
  probe.Run(&Device::RmsNorm, residual, norm, normed.slice(0, kFewRows));
  probe.Run(&Device::Project, in, projection);
  probe.Run(&Device::Route, logits, {}, nullptr, routing);
  probe.Run(&Device::GroupByExpert, routing.experts, kFewRows, kChoices, groups);
  probe.Run(&Device::CombineExperts, outputs, groups.slots, routing, 1, residual);
  probe.Run(&Device::RmsNorm, residual, norm, normed.slice(kFewRows, kFewRows));
  probe.Observe(normed);
  probe.Observe(residual);
  probe.Observe(groups.slots, kFewRows * kChoices);
  probe.Observe(groups.offsets, kExperts + 1);
  probe.Observe(groups.source_rows, kFewRows * kChoices);
}

}  // namespace

void AddRowCases(std::vector<Case>& cases) {
  cases.insert(cases.end(), {{"CopyBytes", 0, RunCopyBytes},
                             {"GatherRows", 0, RunGatherRows},
                             {"RmsNorm", kActivationTolerance, RunNorm<&Device::RmsNorm>},
                             {"AddRmsNorm", kActivationTolerance, RunNorm<&Device::AddRmsNorm>},
                             {"Route", kRowTolerance, RunRoute},
                             {"GroupByExpert", 0, RunGroupByExpert},
                             {"CombineExperts", kActivationTolerance, RunCombineExperts}});
}

void AddFusedCases(std::vector<Case>& cases) {
  cases.push_back(
      {"Project and CombineExperts with the RmsNorm or Route and GroupByExpert after them",
       kActivationTolerance, RunFollowers});
}

}  // namespace conclave::kernels::self_check
