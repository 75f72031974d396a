#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/self_check/probe.h"
#include "kernels/self_check/self_check.h"

namespace conclave::kernels {
namespace self_check {
namespace {

template <typename Value>
std::vector<Value> Distinct(const std::vector<Value>& values) {
  std::vector<Value> distinct;
  for (const Value& value : values) {
    if (std::ranges::find(distinct, value) == distinct.end()) distinct.push_back(value);
  }
  return distinct;
}

// NaN is never within the tolerance.
template <typename Value>
absl::Status CompareValues(const std::vector<Value>& found, const std::vector<Value>& expected,
                           double tolerance, std::string_view whose) {
  for (size_t index = 0; index < expected.size(); ++index) {
    if (std::fabs(static_cast<double>(found[index]) - expected[index]) <= tolerance) continue;
    return Internal("result {} is {}, but {} is {}", index, found[index], whose, expected[index]);
  }
  return absl::OkStatus();
}

absl::Status RunOnBoth(const Case& check, Device& device, Device& cpu, std::string_view advice) {
  Probe found(device);
  check.run(found);
  RETURN_IF_ERROR(found.status());
  Probe expected(cpu);
  check.run(expected);
  RETURN_IF_ERROR(expected.status());
  const absl::Status status = Compare(found, expected, check.tolerance, "the CPU's");
  return status.ok() ? status : Internal("{}{}", Message(status), advice);
}

void AddAllAttentionCases(const SelfCheckShapes& shapes, std::vector<Case>& cases) {
  for (const AttentionGeometry& geometry : Distinct(shapes.attention)) {
    AddAttentionCases(geometry, shapes.cache_encoding, cases);
  }
  for (const LatentGeometry& geometry : Distinct(shapes.latent_attention)) {
    AddLatentCases(geometry, shapes.cache_encoding, cases);
  }
}

// `advice` ends the message of a mismatch.
absl::Status RunCases(const std::vector<Case>& cases, Device& device, std::string_view advice) {
  const std::unique_ptr<Device> cpu = MakeCpuDevice(1);
  for (const Case& check : cases) {
    if (const absl::Status status = RunOnBoth(check, device, *cpu, advice); !status.ok()) {
      return WithContext(status, fmt::format("the self-check of {} failed", check.name));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Compare(const Probe& found, const Probe& expected, float tolerance,
                     std::string_view whose) {
  float largest = 0;
  for (const float value : expected.floats()) largest = std::max(largest, std::fabs(value));
  RETURN_IF_ERROR(CompareValues(found.integers(), expected.integers(), 0, whose));
  return CompareValues(found.floats(), expected.floats(), tolerance * largest, whose);
}

}  // namespace self_check

absl::Status CompareWithCpu(Device& device, const SelfCheckShapes& shapes) {
  std::vector<self_check::Case> cases;
  self_check::AddRowCases(cases);
  self_check::AddSamplingCases(cases);
  for (const Encoding encoding : self_check::Distinct(shapes.weight_encodings)) {
    self_check::AddMultiplyCases(encoding, cases);
  }
  self_check::AddAllAttentionCases(shapes, cases);
  if (shapes.streams > 0) self_check::AddStreamCases(shapes.streams, cases);
  for (const DeltaGeometry& geometry : self_check::Distinct(shapes.delta_rules)) {
    self_check::AddDeltaCases(geometry, cases);
  }
  for (const MatrixFormat& table : shapes.ngram_tables) self_check::AddNgramCases(table, cases);
  if (shapes.has_gates) self_check::AddGateCases(cases);
  self_check::AddFusedCases(cases);
  return self_check::RunCases(cases, device,
                              ". The device, its driver or this build is faulty; "
                              "try another card, or --device cpu");
}

absl::Status CompareAttentionWithCpu(Device& device, const SelfCheckShapes& shapes) {
  std::vector<self_check::Case> cases;
  self_check::AddAllAttentionCases(shapes, cases);
  return self_check::RunCases(cases, device, "");
}

absl::Status CompareFloat8WithCpu(Device& device, MultiplyKind kind) {
  return self_check::RunCases(self_check::BlockFloat8Cases(kind), device, "");
}

}  // namespace conclave::kernels
