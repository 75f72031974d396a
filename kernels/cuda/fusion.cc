#include "kernels/cuda/fusion.h"

#include <functional>

namespace conclave::kernels::cuda {
namespace {

// One block runs an epilogue while the rest of the card is idle, so more work is better off in a
// kernel of its own.
constexpr int kMaxEpilogueRows = 2;
constexpr int kMaxEpilogueHeads = 80;
constexpr int kMaxEpilogueAssignments = 32;

bool Overlaps(Rows rows, const void* begin, const void* end) {
  const std::less<const void*> before;
  return before(rows.data, end) && before(begin, rows.slice(rows.count, 0).data);
}

// A block norms its row while others are still combining theirs.
bool NormsRowByRow(const CombineJob& combine, const NormJob& norm) {
  const Rows out = combine.out;
  const ptrdiff_t assignments = ptrdiff_t{out.count} * combine.routing.per_row;
  const Rows outputs = combine.outputs;
  return norm.in == out &&
         !Overlaps(norm.out, outputs.data, outputs.slice(outputs.count, 0).data) &&
         !Overlaps(norm.out, combine.slots, combine.slots + assignments) &&
         !Overlaps(norm.out, combine.routing.weights, combine.routing.weights + assignments);
}

}  // namespace

template <typename Job>
void Fusion::Hold(const Job& job) {
  stream_.ReleaseHeldWork();
  held_ = job;
  stream_.Hold([this] { Launch(std::get<Job>(held_)); });
}

void Fusion::Launch(const MultiplyJob& job) { multiplier_.Multiply("Project", job); }

void Fusion::Launch(const CombineJob& job) {
  stream_.QueueCall("CombineExperts", cuda::CombineExperts, job);
}

void Fusion::Project(const MultiplyJob& job) {
  job.rows > 0 && job.rows <= kMaxEpilogueRows ? Hold(job) : Launch(job);
}

Epilogue* Fusion::ClaimEpilogue() {
  MultiplyJob* multiply = Held<MultiplyJob>();
  if (multiply == nullptr || multiply->epilogue.is_set()) return nullptr;
  multiply->epilogue.ticket = multiplier_.ticket();
  return &multiply->epilogue;
}

void Fusion::RmsNorm(const NormJob& job) {
  if (CombineJob* combine = Held<CombineJob>(); combine && NormsRowByRow(*combine, job)) {
    combine->then = job;
    return stream_.ReleaseHeldWork();
  }
  if (Epilogue* epilogue = job.in.count <= kMaxEpilogueRows ? ClaimEpilogue() : nullptr) {
    epilogue->norm = job;
    return stream_.ReleaseHeldWork();
  }
  stream_.QueueCall("RmsNorm", cuda::RmsNorm, job);
}

void Fusion::RotateAndStore(const RotateAndStoreJob& job) {
  if (Epilogue* epilogue = job.heads() <= kMaxEpilogueHeads ? ClaimEpilogue() : nullptr) {
    epilogue->heads = job;
    return stream_.ReleaseHeldWork();
  }
  stream_.QueueCall("RotateAndStore", cuda::RotateAndStore, job);
}

void Fusion::Route(const RouteJob& job) {
  if (Epilogue* epilogue = job.logits.count <= kMaxEpilogueRows ? ClaimEpilogue() : nullptr) {
    epilogue->route = job;
    return;
  }
  stream_.QueueCall("Route", cuda::Route, job);
}

void Fusion::GroupByExpert(const GroupJob& job) {
  // Only Route leaves a multiply held with its epilogue set.
  MultiplyJob* multiply = Held<MultiplyJob>();
  if (multiply && multiply->epilogue.is_set() && job.assignments() <= kMaxEpilogueAssignments) {
    multiply->epilogue.group = job;
    return stream_.ReleaseHeldWork();
  }
  stream_.QueueCall("GroupByExpert", cuda::GroupByExpert, job);
}

void Fusion::CombineExperts(const CombineJob& job) {
  if (job.out.count > 0) Hold(job);
}

void Fusion::SetProgressMark(ProgressMark mark) {
  if (CombineJob* combine = Held<CombineJob>()) {
    combine->mark = mark;
    return;
  }
  stream_.QueueCall("EndLayer", cuda::SetProgressMark, mark);
}

}  // namespace conclave::kernels::cuda
