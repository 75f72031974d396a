// The requests of a benchmark, in the order in which they may be sent.
#pragma once

#include <functional>
#include <string>

#include "cli/bench/measurement.h"

namespace conclave::cli {

class Traffic {
 public:
  struct Request {
    std::string body;
    Measurement expected;                            // what is known before it is sent
    std::function<void(const Measurement&)> on_end;  // may be null
  };

  virtual ~Traffic() = default;

  // False while all that is left follows a request in flight.
  virtual bool HasReady() const { return true; }
  virtual Request Next() = 0;
};

}  // namespace conclave::cli
