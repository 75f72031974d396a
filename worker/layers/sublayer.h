// What every kind of sublayer is written against. A kind has one file here, which takes the weights
// and stores that its namesake in model/sublayers declares, and queues its operations.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <absl/status/status.h>

#include "base/arithmetic.h"
#include "base/status.h"
#include "kernels/device.h"
#include "kernels/gate_operations.h"
#include "kernels/latent_operations.h"
#include "kernels/recurrent_operations.h"
#include "kernels/sampling_operations.h"
#include "kernels/scratch_stack.h"
#include "kernels/self_check/self_check.h"
#include "model/model_description.h"
#include "worker/cache/cache_storage.h"
#include "worker/exchange/expert_exchange.h"
#include "worker/weights/expert_shard.h"
#include "worker/weights/replicated_weights.h"

namespace conclave::worker {

using kernels::Rows;

struct Linear {
  kernels::Matrix weight;
  const float* bias = nullptr;

  kernels::Projection To(Rows out) const { return {weight, bias, out}; }
};

// What a layer's sublayers are made from. A role that the layer does not declare gives null.
struct LayerParts {
  const model::ModelDescription& model;
  int layer;
  ReplicatedWeights& weights;
  const CacheStorage& cache;
  const ExpertTables& experts;  // their contents change with the placement

  kernels::Matrix Matrix(const std::string& role) const {
    return weights.TakeMatrix({role, layer});
  }
  const kernels::Matrix* Table(const std::string& role) const {
    return weights.TakeTable({role, layer});
  }
  template <typename Value = float>
  const Value* Values(const std::string& role) const {
    return weights.TakeAs<Value>({role, layer});
  }
  kernels::Norm Norm(const std::string& role) const { return {Values(role), model.norm_epsilon}; }
  // With `role` + "_bias".
  Linear Projection(const std::string& role) const {
    return {Matrix(role), Values(role + "_bias")};
  }
  kernels::LatentCache Store(const std::string& role) const { return cache.Find(layer, role); }
};

// What a layer leaves for later ones, for each row. See model::SharedChoices.
struct Handover {
  int32_t* entries = nullptr;
  int32_t* candidate_blocks = nullptr;
  float* stream_weights = nullptr;  // under model::StreamKind::kLagging
};

// One pass over a step's rows. All that differs between two steps of one size is in device memory,
// so that a CUDA graph can replay what a sublayer queues.
struct PassContext {
  kernels::Device& device;
  kernels::ScratchStack& scratch;
  ExpertExchange& exchange;
  int rows = 0;  // padding included
  kernels::SequenceBatch batch;
  kernels::Chunks chunks;
  const int32_t* tokens = nullptr;
  const int32_t* live_rows = nullptr;        // how many rows are not padding
  std::span<const Rows> rotary_factors;      // for each of the model's ropes
  std::span<int32_t* const> expert_offsets;  // for each layer, if it has experts
  Rows residual;                             // before the norm that gave a sublayer its input
  Handover handover;

  // None for model::kNoRope.
  Rows Factors(int rope) const { return rope == model::kNoRope ? Rows{} : rotary_factors[rope]; }

  // Scratch with a row for each of the pass's. It lasts until the sublayer is done, or until an
  // inner ScratchStack::Scope ends.
  Rows Activations(std::string_view name, int width) const {
    return scratch.Activations(name, rows, width);
  }
  Rows Floats(std::string_view name, int width) const { return scratch.Floats(name, rows, width); }
};

// Fills the rows with zeros. They start on a word, and what is left of their last is theirs.
inline void Clear(kernels::Device& device, Rows rows) {
  const int64_t bits = int64_t{rows.count} * rows.width * BitsPerValue(rows.type);
  device.sampling().ZeroWords(rows.data, static_cast<int>(DivideRoundingUp<int64_t>(bits, 32)));
}

// Where a sublayer's result goes. Usually that is the residual itself, and the last multiply adds
// to it, which saves a pass over the rows.
class Output {
 public:
  // `holds_sum` says whether `rows` are to be added to, or else overwritten.
  Output(kernels::Device& device, Rows rows, float scale, bool holds_sum)
      : device_(device), rows_(rows), scale_(scale), holds_sum_(holds_sum) {}

  void Add(Rows in, const Linear& linear) {
    const kernels::Projection projection = {linear.weight, linear.bias, rows_, scale_,
                                            std::exchange(holds_sum_, true)};
    device_.Project(in, {&projection, 1});
  }

  // For an operation that can only add, by scale().
  Rows sums() {
    if (!std::exchange(holds_sum_, true)) Clear(device_, rows_);
    return rows_;
  }
  float scale() const { return scale_; }

 private:
  kernels::Device& device_;
  const Rows rows_;
  const float scale_;
  bool holds_sum_;
};

class Sublayer {
 public:
  virtual ~Sublayer() = default;

  // Queues the work from the normed input to the output. It also runs dry, to size the scratch, so
  // it must not read device memory, and must take no more scratch for fewer rows.
  virtual absl::Status Queue(const PassContext& pass, Rows in, Output& out) const = 0;
  // For a stage of DSpark: caches what its blocks will see of the model's pass.
  virtual void StoreContext(const PassContext& /*pass*/, Rows /*context*/) const {}
  // Adds the shapes that select kernels, for the device's check at start-up.
  virtual void AddShapes(kernels::SelfCheckShapes& /*shapes*/) const {}
};

std::unique_ptr<Sublayer> MakeSublayer(const model::GqaSpec& spec, const LayerParts& parts);
std::unique_ptr<Sublayer> MakeSublayer(const model::MlaSpec& spec, const LayerParts& parts);
std::unique_ptr<Sublayer> MakeSublayer(const model::CompressedAttentionSpec& spec,
                                       const LayerParts& parts);
std::unique_ptr<Sublayer> MakeSublayer(const model::LinearAttentionSpec& spec,
                                       const LayerParts& parts);
std::unique_ptr<Sublayer> MakeSublayer(const model::DenseMlpSpec& spec, const LayerParts& parts);
std::unique_ptr<Sublayer> MakeSublayer(const model::MoeSpec& spec, const LayerParts& parts);

}  // namespace conclave::worker
