#pragma once

#include <cstddef>
#include <functional>
#include <string_view>

#include "text/jinja/value.h"

namespace conclave::text::jinja {

// The progress of a for loop, which its body sees as `loop`.
class Loop {
 public:
  // The `if` of a loop. It may depend on what the body has done so far, so it is asked about each
  // item as late as possible.
  using Condition = std::function<bool(const Value&)>;

  // `list` is a value that has items. `condition` may be empty.
  Loop(Value list, Condition condition);

  // Moves to the next item, if there is one.
  bool Advance();
  Value current() const { return Accepted(position_ - 1); }
  // Drops the condition, which refers to the statement: a template can keep `loop` beyond its end.
  void Finish();

  // Undefined for a name that is not an attribute.
  Value Attribute(const Value& name);

 private:
  bool HasAtLeast(size_t count);
  size_t Length();
  Value Accepted(size_t index) const;

  Value list_;
  Condition condition_;
  const bool filters_;
  std::vector<size_t> accepted_;  // indices into `list_`, when it filters
  Reservation reservation_;
  size_t examined_ = 0;
  size_t position_ = 0;  // counts from 1
};

}  // namespace conclave::text::jinja
