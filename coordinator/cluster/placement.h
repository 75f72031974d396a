#pragma once

#include <span>

#include "conclave/control/control.pb.h"
#include "model/model_description.h"

namespace conclave::coordinator {

using LayerPlacements = google::protobuf::RepeatedPtrField<control::Epoch::LayerPlacement>;

// Gives each rank a run of neighbouring experts in every layer, since those are neighbours on disk.
// Shares differ by at most one expert, both within a layer and over the whole model.
LayerPlacements PlaceExpertsEvenly(const model::ModelDescription& model, int group_size);

// Places every expert on one of `members`, which are ranks of `home` in ascending order, moving as
// few as it can. An expert is at home if that is among them, else stays where it is in `current`,
// and else goes to the member with the fewest in its layer. So adopting never takes a member past
// an even share of a layer, rounded up.
LayerPlacements PlaceOnMembers(const LayerPlacements& home, const LayerPlacements& current,
                               std::span<const int> members);

// Returns to their homes the experts that `rank` has adopted.
void ReturnAdopted(int rank, const LayerPlacements& home, LayerPlacements& current);

}  // namespace conclave::coordinator
