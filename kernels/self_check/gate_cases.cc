#include "kernels/hyper_connection_row.h"
#include "kernels/self_check/probe.h"

namespace conclave::kernels::self_check {
namespace {

constexpr int kGateRows = 3;
constexpr int kGateStreams = 3;
// Several warps share a run of this width.
constexpr int kGateWidth = 300;

void RunNormAndGate(Probe& probe) {
  using enum HeadNorm::Kind;
  for (const int size : {22, kGateWidth}) {
    const int width = 2 * size;
    const Norm norm{probe.Upload(probe.FineValues(width)), 1e-6F};
    const Rows gates = probe.RandomActivations(kGateRows, width);
    for (const HeadNorm& each :
         {HeadNorm{
              .head_size = size, .norm = norm, .gates = gates, .function = GateFunction::kSilu},
          HeadNorm{.head_size = size, .kind = kNone, .gates = gates},
          HeadNorm{.head_size = size, .norm = norm, .spans_row = true},
          HeadNorm{size, kLayer, norm, probe.Upload(probe.FineValues(size))}}) {
      const Rows out = probe.RandomActivations(kGateRows, width);
      probe.Run(&GateOperations::NormAndGate, probe.RandomActivations(kGateRows, width), each, out);
      probe.Observe(out);
    }
  }
}

void RunMapValues(Probe& probe) {
  using enum ValueMap::Kind;
  for (const ValueMap map : {ValueMap{kSilu}, ValueMap{kSoftCap, 0.5F},
                             ValueMap{kTimes, 0, probe.Upload<float>({0.7F})}}) {
    const Rows rows = probe.RandomActivations(kGateRows, kGateWidth);
    probe.Run(&GateOperations::MapValues, rows, map);
    probe.Observe(rows);
  }
}

void RunGatherChannels(Probe& probe) {
  constexpr int kSize = 40;
  std::vector<int32_t> sources(kGateWidth);
  for (int32_t& source : sources) source = probe.RandomBelow(kSize + 5) - 5;
  const ChannelSources channels{probe.Upload(sources), probe.Upload(probe.FineValues(kSize)),
                                kSize};
  const Rows out = probe.RandomActivations(kGateRows, 2 * kGateWidth);
  probe.Run(&GateOperations::GatherChannels,
            HeadsOf(probe.RandomActivations(kGateRows, 2 * kSize), kSize),
            {kGateRows, 2, kGateWidth}, channels, HeadsOf(out, kGateWidth));
  probe.Observe(out);
}

void RunAddNgramValues(Probe& probe) {
  constexpr int kAll = kGateStreams * kGateWidth;
  const NgramGate gate{
      probe.RandomActivations(kGateRows, kAll), probe.RandomActivations(kGateRows, kGateWidth),
      probe.Upload(probe.FineValues(kAll, 3)), probe.Upload(probe.FineValues(kAll, 3)), 1e-6F};
  const Rows streams = probe.RandomRows(kGateRows, kAll);
  const Rows added = probe.RandomRows(kGateRows, kAll);
  probe.Run(&GateOperations::AddNgramValues, gate, streams, added);
  probe.Observe(streams);
  probe.Observe(added);
}

void RunReadGatedStreams(Probe& probe) {
  constexpr int kAll = kGateStreams * kGateWidth;
  const GatedStreams streams{probe.RandomActivations(kGateRows, kAll),
                             probe.RandomActivations(kGateRows, kAll),
                             probe.RandomRows(kGateRows, kGateStreams)};
  const Rows returns = probe.RandomRows(kGateRows, ReturnsWidth(kGateStreams));
  const Rows out = probe.RandomRows(kGateRows, kGateWidth);
  probe.Run(&GateOperations::ReadGatedStreams, streams, returns, out);
  probe.Observe(returns);
  probe.Observe(out);
}

}  // namespace

void AddGateCases(std::vector<Case>& cases) {
  cases.insert(cases.end(), {{"NormAndGate", kActivationTolerance, RunNormAndGate},
                             {"MapValues", kActivationTolerance, RunMapValues},
                             {"GatherChannels", kActivationTolerance, RunGatherChannels},
                             {"AddNgramValues", kFloatTolerance, RunAddNgramValues},
                             {"ReadGatedStreams", kFloatTolerance, RunReadGatedStreams}});
}

}  // namespace conclave::kernels::self_check
