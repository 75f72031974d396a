#include <numeric>

#include "kernels/self_check/probe.h"

namespace conclave::kernels::self_check {
namespace {

// These operations round only to float32.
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
  const Rows out = probe.RandomRows(kRows, kWidth);
  probe.Run(&Device::GatherRows, probe.RandomRows(5, kWidth), probe.Upload<int32_t>({4, 0, 4}),
            out);
  probe.Observe(out);
}

template <auto kOperation>
void RunNorm(Probe& probe) {
  const Norm norm{probe.Upload(probe.FineValues(kWidth)), 1e-6F};
  const Rows out = probe.RandomRows(kRows, kWidth);
  probe.Run(kOperation, probe.RandomRows(kRows, kWidth), norm, out);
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
  const Rows out = probe.RandomRows(kRows, kWidth);
  probe.Run(&Device::CombineExperts, probe.RandomRows(kRows * kChoices, kWidth),
            probe.Upload(slots), routing, 0.5F, out);
  probe.Observe(out);
}

}  // namespace

void AddRowCases(std::vector<Case>& cases) {
  cases.insert(cases.end(), {{"GatherRows", 0, RunGatherRows},
                             {"RmsNorm", kRowTolerance, RunNorm<&Device::RmsNorm>},
                             {"AddRmsNorm", kRowTolerance, RunNorm<&Device::AddRmsNorm>},
                             {"Route", kRowTolerance, RunRoute},
                             {"GroupByExpert", 0, RunGroupByExpert},
                             {"CombineExperts", kRowTolerance, RunCombineExperts}});
}

}  // namespace conclave::kernels::self_check
