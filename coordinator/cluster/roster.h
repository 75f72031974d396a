// Which of a group's workers should take part in its next epoch.
#pragma once

#include <vector>

namespace conclave::coordinator {

// A worker that holds its own weights.
struct Volunteer {
  int seat = 0;  // its rank in the complete group
  int spare_ranks = 0;
  bool draining = false;
  bool incumbent = false;        // it takes part in the current epoch
  std::vector<int> unreachable;  // the seats that it cannot reach
};

// Returns seats that all reach each other and have room for the experts of the rest, or none if
// there are not enough. Those that are draining are chosen only if the others would not do.
// `volunteers` and the result are in ascending order.
std::vector<int> ChooseMembers(const std::vector<Volunteer>& volunteers, int group_size);

// Returns the seats that should step while those that are `chosen` load the experts of the
// incumbents that are draining: both together, or just the chosen if they cannot be one group.
std::vector<int> ChooseInterim(std::vector<Volunteer> volunteers, const std::vector<int>& chosen,
                               int group_size);

}  // namespace conclave::coordinator
