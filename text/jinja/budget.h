// Bounds the time and memory of one rendering.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/memory_budget.h"

namespace conclave::text::jinja {

// While one lives, its thread's work is charged to it. It is found through the thread, not passed
// down, so that values charge for themselves and no filter can forget to. It must outlive the
// values made under it. Without one, as during parsing, nothing is charged.
class Budget {
 public:
  Budget(int64_t steps, int64_t bytes);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  // All of these throw once a limit is passed.
  static void Spend(size_t steps);
  static void SpendOnCopy(size_t bytes) { Spend(bytes / 256); }
  // For text that is examined a character at a time.
  static void SpendOnScan(size_t bytes) { Spend(bytes / 4); }

 private:
  friend class Reservation;
  friend class StringBuilder;

  const int64_t step_limit_;
  const int64_t byte_limit_;
  int64_t steps_ = 0;
  int64_t bytes_ = 0;
  MemoryCharge memory_ = MemoryCharge::ForThisThread();  // covers the most that `bytes_` has been
};

// Memory that counts against the budget until this is destroyed.
class Reservation {
 public:
  explicit Reservation(size_t bytes = 0);
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation();

  void Grow(size_t bytes);

 private:
  Budget* budget_;
  int64_t bytes_ = 0;
};

// For any string that could be much longer than what it is made from.
class StringBuilder {
 public:
  StringBuilder& operator<<(std::string_view text);
  void Repeat(std::string_view text, int64_t count);
  std::string Finish() { return std::move(text_); }

 private:
  std::string text_;
  Reservation reservation_;
};

}  // namespace conclave::text::jinja
