// What the self-check's cases are written with.
#pragma once

#include <functional>
#include <random>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "kernels/device.h"
#include "kernels/gate_operations.h"
#include "kernels/latent_operations.h"
#include "kernels/recurrent_operations.h"
#include "kernels/sampling_operations.h"
#include "kernels/self_check/self_check.h"

namespace conclave::kernels::self_check {

inline constexpr Grouping kMxfp4{1, 32, ScaleType::kExponent};
inline constexpr Grouping kNvfp4{1, 16, ScaleType::kFloat8};

// One run of a case on one device. Every probe draws the same random inputs. After a failure it
// does nothing, so a case need not look for one.
class Probe {
 public:
  explicit Probe(Device& device) : device_(device) {}

  // Multiples of 1/128 in [-1, 1], which every encoding holds exactly.
  std::vector<float> CoarseValues(size_t count);
  // In [-magnitude, magnitude].
  std::vector<float> FineValues(size_t count, float magnitude = 1);
  int32_t RandomBelow(int limit) { return static_cast<int32_t>(random_() % limit); }

  std::byte* Allocate(size_t bytes);
  template <typename Value>
  Value* Upload(const std::vector<Value>& values) {
    std::byte* memory = Allocate(values.size() * sizeof(Value));
    if (status_.ok()) device_.Upload(std::as_bytes(std::span(values)), memory);
    return reinterpret_cast<Value*>(memory);
  }

  // Outputs start as these too, so that one left unwritten shows.
  Rows RandomRows(int count, int width);
  // In bfloat16 if the device takes that, so the values must be exact in it.
  Rows NarrowRows(const std::vector<float>& values, int width);
  HostMatrix RandomHostMatrix(MatrixFormat format);
  Matrix Pack(const HostMatrix& matrix);
  // With the groups of MXFP4 or NVFP4, it is in that format.
  Matrix RandomMatrix(MatrixFormat format);

  // Of the device, or of one of its groups of operations.
  template <typename Operations, typename... Params>
  void Run(void (Operations::*operation)(Params...), std::type_identity_t<Params>... arguments) {
    if (status_.ok()) (Find<Operations>().*operation)(arguments...);
  }

  // A batch of one sequence, whose pages start the table.
  SequenceBatch OneSequence(int first_position, int rows) {
    return {Upload<SequenceRows>({{0, rows, first_position, 0}}), 1};
  }
  // With pages for so many rows.
  LatentCache EmptyCache(LatentRowFormat format, int rows);

  // RandomRows, as NarrowRows.
  Rows RandomActivations(int count, int width) {
    return NarrowRows(CoarseValues(static_cast<size_t>(count) * width), width);
  }

  // Floats must be near the CPU's, and integers equal to them.
  void Observe(Rows rows);
  void Observe(const int32_t* integers, size_t count);
  void Observe(const TokenScore* scores, size_t count);

  const absl::Status& status() const { return status_; }
  const std::vector<float>& floats() const { return floats_; }
  const std::vector<int32_t>& integers() const { return integers_; }

 private:
  template <typename Operations>
  Operations& Find() {
    return std::get<Operations&>(std::tie(device_, device_.latent(), device_.recurrent(),
                                          device_.gates(), device_.sampling()));
  }
  template <typename Value>
  std::vector<Value> Download(const Value* from, size_t count);

  Device& device_;
  absl::Status status_;
  std::minstd_rand random_;
  std::vector<DeviceMemory> memory_;
  std::vector<float> floats_;
  std::vector<int32_t> integers_;
};

// For what rounds only to float32.
inline constexpr float kFloatTolerance = 0x1p-12F;
// For float32 arithmetic whose result is stored as an activation, which rounds it by up to 2^-8.
inline constexpr float kActivationTolerance = 0x1p-8F + 0x1p-12F;
// Nearly equal values may become neighbouring FP8 codes, which are up to an eighth apart.
inline constexpr float kCodeTolerance = 0.15F;

struct Case {
  std::string name;
  // As a share of the largest of the CPU's results. A wrong kernel errs by about that result
  // itself, so this is generous: a sound GPU must never be refused.
  float tolerance = 0;
  std::function<void(Probe&)> run;
};

// Of two probes that have observed the same. `whose` names the second in a message.
absl::Status Compare(const Probe& found, const Probe& expected, float tolerance,
                     std::string_view whose);

void AddMultiplyCases(Encoding encoding, std::vector<Case>& cases);
std::vector<Case> BlockFloat8Cases(MultiplyKind kind);
void AddAttentionCases(AttentionGeometry geometry, Encoding cache, std::vector<Case>& cases);
void AddLatentCases(const LatentGeometry& geometry, Encoding cache, std::vector<Case>& cases);
void AddStreamCases(int streams, std::vector<Case>& cases);
void AddDeltaCases(const DeltaGeometry& geometry, std::vector<Case>& cases);
void AddNgramCases(const MatrixFormat& table, std::vector<Case>& cases);
void AddGateCases(std::vector<Case>& cases);
// Those that are the same for every model.
void AddRowCases(std::vector<Case>& cases);
void AddFusedCases(std::vector<Case>& cases);
void AddSamplingCases(std::vector<Case>& cases);

}  // namespace conclave::kernels::self_check
