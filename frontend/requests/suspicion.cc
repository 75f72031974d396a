#include "frontend/requests/suspicion.h"

#include <algorithm>
#include <utility>

namespace conclave::frontend {
namespace {

int DeathsOf(const Trial::Suspect& suspect) { return suspect.suspicion.deaths(); }

}  // namespace

void Suspicion::OnNewAttempt() {
  computed_ = 0;
  survived_at_.reset();
}

void Suspicion::OnProgress(int computed) {
  retraced_ |= computed_ < place_ && computed <= place_;
  computed_ = computed;
  if (computed >= place_ + kTokensThatClear) deaths_ = 0;
}

bool Suspicion::IsNearThePlace(int step_tokens) const {
  return computed_ == 0 || computed_ + step_tokens > place_;
}

bool Suspicion::OnDeath() {
  if (!std::exchange(exposed_, false)) return false;
  const bool retraced = std::exchange(retraced_, false);
  const std::optional<int> before = std::exchange(survived_at_, computed_);
  // It is on its way back, and other ranks' deaths have not kept it from advancing.
  if (deaths_ > 0 && before && computed_ >= *before + kTokensThatClear) return false;
  if (deaths_ > 0) {
    ++deaths_;
    if (retraced) ++retraced_deaths_;
  } else {
    deaths_ = 1;
    retraced_deaths_ = 0;
    place_ = computed_;
  }
  return true;
}

std::optional<RequestId> Trial::FindCulprit(std::span<const Suspect> suspects) {
  const auto worst = std::ranges::max_element(suspects, {}, DeathsOf);
  if (worst == suspects.end() || !worst->suspicion.guilty()) return std::nullopt;
  const auto is_as_likely = [&](const Suspect& other) {
    return other.id != worst->id && DeathsOf(other) + 2 > DeathsOf(*worst);
  };
  return std::ranges::any_of(suspects, is_as_likely) ? std::nullopt : std::optional(worst->id);
}

std::vector<RequestId> Trial::Divide(std::vector<Suspect> suspects) {
  if (suspects.empty()) return {};
  // Under load, newcomers keep becoming suspects, so only the earliest are halved.
  const int most = DeathsOf(*std::ranges::max_element(suspects, {}, DeathsOf));
  const auto later = std::ranges::stable_partition(
      suspects, [&](const Suspect& suspect) { return DeathsOf(suspect) == most; });
  const auto half = later.begin() - (later.begin() - suspects.begin()) / 2;
  std::vector<RequestId> held;
  for (const std::span<const Suspect> part : {std::span(later), std::span(half, later.begin())}) {
    if (!part.empty()) halves_.emplace_front();
    for (const Suspect& suspect : part) {
      halves_.front().push_back(suspect.id);
      held_.insert(suspect.id);
      held.push_back(suspect.id);
    }
  }
  return held;
}

std::vector<RequestId> Trial::Release() {
  std::vector<RequestId> released;
  for (; released.empty() && !halves_.empty(); halves_.pop_front()) {
    for (const RequestId id : halves_.front()) {
      if (held_.erase(id) > 0) released.push_back(id);
    }
  }
  return released;
}

}  // namespace conclave::frontend
