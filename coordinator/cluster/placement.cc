#include "coordinator/cluster/placement.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

namespace conclave::coordinator {

LayerPlacements PlaceExpertsEvenly(const model::ModelDescription& model, int group_size) {
  LayerPlacements layers;
  int next_for_extra = 0;  // the ranks take turns at the experts that do not divide evenly
  for (const model::LayerSpec& spec : model.layers) {
    control::Epoch::LayerPlacement& layer = *layers.Add();
    const int experts = spec.moe() != nullptr ? spec.moe()->experts : 0;
    const int extras = experts % group_size;
    for (int rank = 0; rank < group_size; ++rank) {
      const bool has_extra = (rank - next_for_extra + group_size) % group_size < extras;
      layer.mutable_owners()->Resize(
          layer.owners_size() + experts / group_size + (has_extra ? 1 : 0), rank);
    }
    next_for_extra = (next_for_extra + extras) % group_size;
  }
  return layers;
}

LayerPlacements PlaceOnMembers(const LayerPlacements& home, const LayerPlacements& current,
                               std::span<const int> members) {
  const auto is_member = [&](int rank) { return std::ranges::binary_search(members, rank); };
  LayerPlacements layers = current;
  std::map<int, int> in_model;
  for (int layer = 0; layer < layers.size(); ++layer) {
    std::map<int, int> in_layer;
    std::vector<int32_t*> orphans;
    for (int expert = 0; expert < layers[layer].owners_size(); ++expert) {
      int32_t& owner = (*layers[layer].mutable_owners())[expert];
      if (is_member(home[layer].owners(expert))) owner = home[layer].owners(expert);
      if (!is_member(owner)) orphans.push_back(&owner);
      ++in_layer[owner];
      ++in_model[owner];
    }
    std::vector<int> adopters;
    for (size_t count = 0; count < orphans.size(); ++count) {
      const int adopter = std::ranges::min(
          members, {}, [&](int rank) { return std::pair(in_layer[rank], in_model[rank]); });
      ++in_layer[adopter];
      ++in_model[adopter];
      adopters.push_back(adopter);
    }
    // Each then reads a run of neighbours.
    std::ranges::sort(adopters);
    for (size_t index = 0; index < orphans.size(); ++index) *orphans[index] = adopters[index];
  }
  return layers;
}

void ReturnAdopted(int rank, const LayerPlacements& home, LayerPlacements& current) {
  for (int layer = 0; layer < current.size(); ++layer) {
    for (int expert = 0; expert < current[layer].owners_size(); ++expert) {
      if (current[layer].owners(expert) != rank) continue;
      current[layer].set_owners(expert, home[layer].owners(expert));
    }
  }
}

}  // namespace conclave::coordinator
