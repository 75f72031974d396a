#include "worker/weights/expert_load.h"

#include <array>
#include <utility>

#include "base/status.h"

namespace conclave::worker {
namespace {

std::vector<model::WeightId> MatricesOf(const std::vector<ExpertId>& experts) {
  std::vector<model::WeightId> matrices;
  for (const auto [layer, expert] : experts) {
    for (const char* role : model::kMlpRoles) matrices.push_back({role, layer, expert});
  }
  return matrices;
}

uint64_t StoredBytes(const checkpoint::Checkpoint& checkpoint,
                     const std::vector<model::WeightId>& matrices) {
  uint64_t bytes = 0;
  for (const model::WeightId& id : matrices) bytes += checkpoint.Format(id).bytes();
  return bytes;
}

}  // namespace

ExpertLoad::ExpertLoad(const checkpoint::Checkpoint& checkpoint, kernels::Device& device,
                       const std::vector<ExpertId>& experts)
    : checkpoint_(checkpoint),
      device_(device),
      matrices_(MatricesOf(experts)),
      progress_("experts", StoredBytes(checkpoint, matrices_)),
      reader_(checkpoint, matrices_) {}

absl::StatusOr<std::optional<PackedExpert>> ExpertLoad::PackNext() {
  const model::WeightId& id = matrices_[packed_];
  const size_t place = packed_++ % model::kMlpRoles.size();
  if (place == 0) RETURN_IF_ERROR(BeginExpert({id.layer, id.expert}));
  ASSIGN_OR_RETURN(const HostMatrix* const stored, reader_.Next());
  const std::array targets = {&expert_.w13.gate, &expert_.w13.up, &expert_.w2};
  *targets[place] = device_.PackMatrix(*stored, next_);
  next_ += device_.PackedBytes(stored->format);
  progress_.Add(checkpoint_.Format(id).bytes());
  if (done()) progress_.Finish();
  if (place + 1 < model::kMlpRoles.size()) return std::nullopt;
  return std::exchange(expert_, {});
}

absl::Status ExpertLoad::BeginExpert(ExpertId id) {
  expert_.id = id;
  for (const char* role : model::kMlpRoles) {
    expert_.bytes += device_.PackedBytes(checkpoint_.Format({role, id.layer, id.expert}));
  }
  ASSIGN_OR_RETURN(expert_.memory,
                   device_.Allocate(expert_.bytes, kernels::Device::Usage::kFilledAtOnce));
  next_ = expert_.memory.get();
  expert_.w13.activation = checkpoint_.model().activation;
  expert_.w13.limit = checkpoint_.model().gate_limit;
  return absl::OkStatus();
}

}  // namespace conclave::worker
