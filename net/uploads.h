// The requests that are still arriving on one port.
//
// A client can leave one unfinished until it times out. So together they have only a part of the
// budget, and when that is full it is not the newcomer that is refused, but the oldest. A small
// one is spared unless small ones are many, since ending it would free next to nothing.
#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <utility>

#include <absl/status/status.h>

#include "base/memory_budget.h"
#include "net/client_limits.h"

namespace conclave::net {

class Upload;

// It and its uploads belong to one thread.
class Uploads {
 public:
  explicit Uploads(MemoryBudget budget) : budget_(std::move(budget)) {}

  // For readers to refuse by, as soon as a size is announced. What a request holds depends on how
  // its bytes were cut, so that must not decide whether it is too large.
  SizeLimit largest_request() const;

  // Refuses uploads until the rest fit. To be called after any has grown, where it is safe for any
  // to end.
  void MakeRoom();

 private:
  friend class Upload;

  size_t share() const { return budget_.limit() / 4; }
  size_t least_share() const { return budget_.limit() / 64; }
  // Null if all fit.
  Upload* NextToRefuse() const;

  MemoryBudget budget_;
  std::list<Upload*> open_;   // the oldest first
  std::list<Upload*> large_;  // in the order in which they became so
  size_t bytes_ = 0;
  size_t large_bytes_ = 0;
};

class Upload {
 public:
  // `refuse` must destroy the upload.
  Upload(std::shared_ptr<Uploads> port, std::function<void(const absl::Status&)> refuse);
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;
  ~Upload();

  // The errors are those of MemoryCharge::Take.
  absl::Status GrowTo(size_t bytes);

 private:
  friend class Uploads;

  const std::shared_ptr<Uploads> port_;
  const std::list<Upload*>::iterator place_;
  std::optional<std::list<Upload*>::iterator> place_among_large_;
  std::function<void(const absl::Status&)> refuse_;
  MemoryCharge memory_;
};

}  // namespace conclave::net
