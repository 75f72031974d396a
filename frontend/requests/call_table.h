// Every open call. A call has one or more choices, each of which is a request of its own.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/status/status.h>

#include "frontend/api/inference.h"
#include "frontend/requests/request_table.h"

namespace conclave::frontend {

// Joins the choices' replies into the one stream that ReplyHandler describes.
class CallTable {
 public:
  // `requests` must outlive the table.
  explicit CallTable(RequestTable& requests) : requests_(requests) {}

  // Takes in a call that is still being prepared. Start or Refuse must follow. `name` is for the
  // log, and may be empty.
  RequestId Open(std::string_view name, const CallShape& shape, ReplyHandler on_reply,
                 Clock::time_point now);
  // These three do nothing if the call has ended. Start takes the generations of the next
  // choices, until each has had one.
  void Start(RequestId id, std::vector<std::unique_ptr<Generation>> generations);
  void Refuse(RequestId id, const absl::Status& error);
  void Cancel(RequestId id);
  int size() const { return static_cast<int>(calls_.size()); }

 private:
  // Of one prompt's choices.
  struct Finished {
    int count = 0;
    int most_tokens = 0;
  };

  struct Call {
    ReplyHandler on_reply;
    std::vector<RequestId> choices;
    int choices_per_prompt = 1;
    size_t started = 0;
    int unfinished = 0;
    v1::Usage total;
    absl::flat_hash_map<int, Finished> by_prompt;
  };

  void OnReply(RequestId id, absl::StatusOr<v1::GenerateReply> reply);
  // Null if the call has ended.
  std::shared_ptr<Call> Remove(RequestId id);

  RequestTable& requests_;
  // Shared, because a handler may cancel its own call.
  absl::flat_hash_map<RequestId, std::shared_ptr<Call>> calls_;
  RequestId last_id_ = 0;
};

}  // namespace conclave::frontend
