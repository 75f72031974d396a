#include "coordinator/cluster/roster.h"

#include <algorithm>
#include <tuple>

namespace conclave::coordinator {
namespace {

bool Accuses(const Volunteer& accuser, const Volunteer& accused) {
  return std::ranges::count(accuser.unreachable, accused.seat) > 0;
}

// Leaves out whoever has the most broken links, until none is broken. Of two with as many, it is
// the newcomer, or else the accused, since a worker that is wholly cut off can accuse nobody.
void RemoveUnreachable(std::vector<Volunteer>& chosen) {
  const auto blame = [&](const Volunteer& one) {
    int broken = 0;
    int accusers = 0;
    for (const Volunteer& other : chosen) {
      if (Accuses(other, one)) ++accusers;
      if (Accuses(other, one) || Accuses(one, other)) ++broken;
    }
    return std::tuple(broken, !one.incumbent, accusers, one.seat);
  };
  const auto accuses_anyone = [](const Volunteer& one) { return !one.unreachable.empty(); };
  while (std::ranges::any_of(chosen, accuses_anyone)) {
    const auto worst = std::ranges::max_element(chosen, {}, blame);
    if (std::get<0>(blame(*worst)) == 0) return;
    chosen.erase(worst);
  }
}

std::vector<int> ChooseAmong(std::vector<Volunteer> chosen, int group_size) {
  RemoveUnreachable(chosen);
  while (!chosen.empty()) {
    const auto tightest = std::ranges::min_element(chosen, {}, &Volunteer::spare_ranks);
    if (group_size - std::ssize(chosen) <= tightest->spare_ranks) break;
    chosen.erase(tightest);
  }
  std::vector<int> seats(chosen.size());
  std::ranges::transform(chosen, seats.begin(), &Volunteer::seat);
  return seats;
}

}  // namespace

std::vector<int> ChooseMembers(const std::vector<Volunteer>& volunteers, int group_size) {
  std::vector<Volunteer> staying = volunteers;
  std::erase_if(staying, [](const Volunteer& one) { return one.draining; });
  const std::vector<int> seats = ChooseAmong(staying, group_size);
  return seats.empty() ? ChooseAmong(volunteers, group_size) : seats;
}

std::vector<int> ChooseInterim(std::vector<Volunteer> volunteers, const std::vector<int>& chosen,
                               int group_size) {
  std::vector<int> incumbents;
  for (Volunteer& one : volunteers) {
    if (!one.incumbent) continue;
    one.draining = false;
    incumbents.push_back(one.seat);
  }
  const std::vector<int> both = ChooseMembers(volunteers, group_size);
  const bool will_do = !chosen.empty() && std::ranges::includes(both, chosen) &&
                       std::ranges::includes(both, incumbents);
  return will_do ? both : chosen;
}

}  // namespace conclave::coordinator
