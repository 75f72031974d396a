#include "kernels/device_watch.h"

#include <utility>

namespace conclave::kernels {

void DeviceWatch::Attach(uint32_t* mark) {
  const Lock lock(mutex_);
  mark_ = mark;
}

uint32_t DeviceWatch::mark() {
  const Lock lock(mutex_);
  return mark_ == nullptr ? 0 : std::atomic_ref(*mark_).load();
}

DeviceWatch::Activity DeviceWatch::Look() {
  const Lock lock(mutex_);
  const bool in_call = open_calls_ > 0;
  const uint64_t calls = returned_calls_;
  const uint32_t mark = mark_ == nullptr ? seen_mark_ : std::atomic_ref(*mark_).load();
  const bool returned = std::exchange(seen_calls_, calls) != calls;
  const bool passed_a_mark = std::exchange(seen_mark_, mark) != mark;
  if (returned || passed_a_mark) return Activity::kAdvancing;
  return in_call ? Activity::kStuck : Activity::kIdle;
}

}  // namespace conclave::kernels
