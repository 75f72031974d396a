#include "text/jinja/loop.h"

#include "text/jinja/arguments.h"
#include "text/jinja/error.h"

namespace conclave::text::jinja {

Loop::Loop(Value list, Condition condition)
    : list_(std::move(list)), condition_(std::move(condition)), filters_(condition_ != nullptr) {}

bool Loop::Advance() {
  if (!HasAtLeast(position_ + 1)) return false;
  ++position_;
  return true;
}

void Loop::Finish() { condition_ = nullptr; }

bool Loop::HasAtLeast(size_t count) {
  const Items& items = list_.items();
  if (!filters_) return items.size() >= count;
  while (condition_ && accepted_.size() < count && examined_ < items.size()) {
    const size_t index = examined_++;
    if (!condition_(items[index])) continue;
    reservation_.Grow(sizeof index);
    accepted_.push_back(index);
  }
  return accepted_.size() >= count;
}

size_t Loop::Length() {
  return HasAtLeast(list_.items().size()) ? list_.items().size() : accepted_.size();
}

Value Loop::Accepted(size_t index) const {
  return list_.items()[filters_ ? accepted_[index] : index];
}

Value Loop::Attribute(const Value& name) {
  const std::string_view key = name.string();
  if (key == "index") return position_;
  if (key == "index0") return position_ - 1;
  if (key == "first") return position_ == 1;
  if (key == "last") return !HasAtLeast(position_ + 1);
  if (key == "length") return Length();
  if (key == "revindex") return Length() - position_ + 1;
  if (key == "revindex0") return Length() - position_;
  if (key == "previtem" && position_ > 1) return Accepted(position_ - 2);
  if (key == "nextitem" && HasAtLeast(position_ + 1)) return Accepted(position_);
  if (key == "depth") return 1;
  if (key == "depth0") return 0;
  if (key != "cycle") return Value::Undefined(name);
  return Value::Function([index = position_ - 1](const Arguments& arguments) {
    if (arguments.positional.empty()) Fail("loop.cycle needs something to cycle through");
    return arguments.positional[index % arguments.positional.size()];
  });
}

}  // namespace conclave::text::jinja
