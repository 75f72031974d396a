// All the weights that a model calls for: its sublayers', and those around and between them.
#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "model/model_description.h"

namespace conclave::model {

// A layer's two places for a sublayer. The roles of the weights around one begin with these:
// "_norm" on its input, perhaps "_output_norm", and a hyper-connection's "_mix", "_mix_bases" and
// "_mix_scales", or the "_mix_down", "_mix_up" and "_mix_back" of gated streams.
inline constexpr const char* kAttentionPlace = "attention";
inline constexpr const char* kMlpPlace = "mlp";
// The same for what lies between the last layer and the head.
inline constexpr const char* kFinalPlace = "final";

// kEmbedding and kHead.
TensorList VocabularyTensors(const ModelBasics& model);
TensorList LayerTensors(const ModelDescription& model, int layer);
// Of kFinalPlace. The model has them, and so has a drafter's last layer.
TensorList FinalTensors(const ModelBasics& model, bool of_drafter = false);
// What lies before a drafter's first layer.
TensorList BlockInputTensors(const ModelBasics& model);

// All of those as one list, in which each MLP is its three matrices.
class ModelTensors {
 public:
  struct Entry {
    WeightId id;  // expert 0 stands for all of its layer's
    TensorSpec spec;
    int copies = 1;  // how many experts it stands for

    bool is_routed() const { return id.expert != WeightId::kNone; }
  };

  // A model that ties its head to its embedding has no kHead.
  ModelTensors(const ModelDescription& model, bool ties_head);

  // In the order of their declarations.
  const std::vector<Entry>& entries() const { return entries_; }
  const std::map<WeightId, std::vector<std::byte>>& constants() const { return constants_; }
  // `id` must be a weight that the model calls for.
  const TensorSpec& Find(const WeightId& id) const;

 private:
  void Add(const TensorList& list, int layer, int hidden_size);
  void Add(Entry entry);

  std::vector<Entry> entries_;
  std::map<WeightId, size_t> places_;
  std::map<WeightId, std::vector<std::byte>> constants_;
};

}  // namespace conclave::model
