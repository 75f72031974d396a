#include "text/jinja/budget.h"

#include <algorithm>

#include "base/step_allowance.h"
#include "text/jinja/error.h"

namespace conclave::text::jinja {
namespace {

thread_local Budget* current_budget = nullptr;

}  // namespace

Budget::Budget(int64_t steps, int64_t bytes)
    : step_limit_(std::min(steps, StepAllowance::Left())), byte_limit_(bytes) {
  current_budget = this;
}

Budget::~Budget() {
  current_budget = nullptr;
  StepAllowance::Spend(steps_);
}

void Budget::Spend(size_t steps) {
  if (current_budget == nullptr) return;
  current_budget->steps_ += static_cast<int64_t>(steps);
  if (current_budget->steps_ > current_budget->step_limit_) {
    Fail("rendering takes more than {} steps", current_budget->step_limit_);
  }
}

Reservation::Reservation(size_t bytes) : budget_(current_budget) { Grow(bytes); }

Reservation::~Reservation() {
  if (budget_ != nullptr) budget_->bytes_ -= bytes_;
}

void Reservation::Grow(size_t bytes) {
  if (budget_ == nullptr) return;
  if (bytes > static_cast<size_t>(budget_->byte_limit_ - budget_->bytes_)) {
    Fail("rendering needs more than {} bytes of memory", budget_->byte_limit_);
  }
  // A string that grows has room to spare.
  const size_t total = budget_->bytes_ + bytes;
  if (!budget_->memory_.GrowTo(total + total / 2).ok()) Fail("the server has no memory to spare");
  Budget::Spend(1);
  Budget::SpendOnCopy(bytes);
  budget_->bytes_ += static_cast<int64_t>(bytes);
  bytes_ += static_cast<int64_t>(bytes);
}

StringBuilder& StringBuilder::operator<<(std::string_view text) {
  if (current_budget != nullptr &&
      std::ssize(text_) + std::ssize(text) > current_budget->byte_limit_ / 8) {
    Fail("a string or the output is longer than {} bytes", current_budget->byte_limit_ / 8);
  }
  reservation_.Grow(text.size());
  text_ += text;
  return *this;
}

void StringBuilder::Repeat(std::string_view text, int64_t count) {
  for (; count > 0 && !text.empty(); --count) *this << text;
}

}  // namespace conclave::text::jinja
