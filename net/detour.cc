#include "net/detour.h"

#include <utility>

namespace conclave::net {
namespace {

thread_local Detour* current_detour = nullptr;

}  // namespace

Detour::Result Detour::Take(size_t errand_bytes, Errand errand) {
  Detour* detour = current_detour;
  if (detour == nullptr) return errand(TieredQueue::NeverYield);
  if (detour->result_) return *detour->result_;
  detour->errand_ = std::move(errand);
  detour->errand_bytes_ = errand_bytes;
  return absl::UnavailableError("the work waits for its errand");
}

bool Detour::Run(const std::function<void()>& work) {
  current_detour = this;
  work();
  current_detour = nullptr;
  return errand_ == nullptr;
}

bool Detour::DoErrand(const TieredQueue::MustYield& must_yield) {
  Result result = errand_(must_yield);
  if (absl::IsCancelled(result.status())) return false;
  result_ = std::move(result);
  errand_ = nullptr;
  return true;
}

void Detour::Cancel() {
  result_ = absl::CancelledError("the caller has left");
  errand_ = nullptr;
}

}  // namespace conclave::net
