// Nearly every operation of a template can fail, and each failure ends the rendering. So this
// folder throws, and ChatTemplate turns the exception into a status.
#pragma once

#include <string>
#include <utility>

#include <fmt/core.h>

namespace conclave::text::jinja {

struct Error {
  std::string message;
  int line = 0;  // 0 until a caller that knows it fills it in
  bool raised_by_template = false;
};

template <typename... Args>
[[noreturn]] void Fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error{fmt::format(format, std::forward<Args>(args)...)};
}

// Counts one level of recursion for as long as it lives.
class Nesting {
 public:
  Nesting(int& depth, int limit) : depth_(depth) {
    if (depth_ >= limit) Fail("the template nests or recurses more than {} levels deep", limit);
    ++depth_;
  }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

}  // namespace conclave::text::jinja
