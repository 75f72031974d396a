// Matches the weights that a model calls for with the tensors that a checkpoint has. Every tensor
// is used, set aside with a reason, or reported; so is every weight that is missing or misshapen.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_set>

#include <absl/status/status.h>

#include "base/findings.h"
#include "checkpoint/files/safetensors.h"
#include "checkpoint/formats/format.h"
#include "model/common/declarations.h"

namespace conclave::checkpoint {

// A weight that is not a matrix is kept as a matrix of one row.
using Manifest = std::map<model::WeightId, std::unique_ptr<StoredMatrix>>;

class Ledger {
 public:
  Ledger(const TensorsByName& tensors, const FormatHints& hints, Findings& findings)
      : tensors_(tensors), hints_(hints), findings_(findings) {}

  // A module that is not there has no parts.
  Module FindModule(std::string_view prefix, std::string_view name = "") const;
  // transformers stores fused experts under the bare name, and their scales after an underscore.
  Module FindFusedModule(std::string_view prefix, std::string_view name) const;

  // Returns false after reporting a fault.
  bool Add(const model::WeightId& id, const Module& module, const Slice& slice);
  // The same for each of the slice's experts.
  bool AddStack(const char* role, int layer, const Module& module, Slice slice);
  // Adds the gate, up and down matrices of all of a layer's experts.
  void AddFusedExperts(int layer, const Module& gate_up, const Module& down,
                       const model::MlpTensors& moe, int hidden_size, bool alternates);
  // As Add, for a matrix that is used where it lies in its file.
  void AddHostTable(const model::WeightId& id, Module module, const Slice& slice);
  // These take one tensor as it is: of floats, of 64-bit integers, or of integers that are below
  // `experts`.
  void AddValues(const model::WeightId& id, const std::string& name, const Shape& shape,
                 int sections = 1, int section = 0);
  void AddIntegers(const model::WeightId& id, const std::string& name, const Shape& shape);
  void AddExpertNumbers(const model::WeightId& id, const std::string& name, const Shape& shape,
                        int experts);
  // Leaves out, with one notice, the tensors whose names start with `prefix` and are not used yet.
  void SetAside(std::string_view prefix, std::string_view reason);

  // Reports the tensors that are left over.
  Manifest Close(std::string_view family) &&;

 private:
  // Null after reporting a fault.
  const TensorsByName::value_type* Take(const std::string& name, const Shape& shape);
  void CollectParts(Module& module, char separator) const;
  void Report(const absl::Status& fault);

  const TensorsByName& tensors_;
  const FormatHints& hints_;
  Findings& findings_;
  Manifest manifest_;
  std::unordered_set<const Tensor*> accounted_;
};

}  // namespace conclave::checkpoint
