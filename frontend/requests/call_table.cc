#include "frontend/requests/call_table.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/printable.h"
#include "base/status.h"

namespace conclave::frontend {
namespace {

constexpr size_t kMaxNameBytes = 128;

}  // namespace

RequestId CallTable::Open(std::string_view name, const CallShape& shape, ReplyHandler on_reply,
                          Clock::time_point now) {
  const RequestId id = ++last_id_;
  const auto call = calls_[id] = std::make_shared<Call>(Call{
      .on_reply = std::move(on_reply),
      .choices_per_prompt = shape.choices_per_prompt,
      .unfinished = shape.choices,
  });
  const std::string call_name = name.empty() ? std::to_string(id) : Printable(name, kMaxNameBytes);
  for (int index = 0; index < shape.choices; ++index) {
    call->choices.push_back(requests_.Open(
        shape.choices == 1 ? call_name : fmt::format("{}/{}", call_name, index),
        {.call = id, .priority = shape.priority, .trace_id = shape.trace_id},
        [this, id](absl::StatusOr<v1::GenerateReply> reply) { OnReply(id, std::move(reply)); },
        now));
  }
  return id;
}

void CallTable::Start(RequestId id, std::vector<std::unique_ptr<Generation>> generations) {
  const auto found = calls_.find(id);
  if (found == calls_.end()) return;
  const std::shared_ptr<Call> call = found->second;
  CONCLAVE_CHECK(call->started + generations.size() <= call->choices.size());
  for (std::unique_ptr<Generation>& generation : generations) {
    requests_.Start(call->choices[call->started++], std::move(generation));
  }
}

void CallTable::Refuse(RequestId id, const absl::Status& error) {
  const std::shared_ptr<Call> call = Remove(id);
  if (!call) return;
  for (const RequestId choice : call->choices) requests_.Fail(choice, error);
  call->on_reply(error);
}

void CallTable::Cancel(RequestId id) {
  const std::shared_ptr<Call> call = Remove(id);
  if (!call) return;
  for (const RequestId choice : call->choices) requests_.Cancel(choice);
}

void CallTable::OnReply(RequestId id, absl::StatusOr<v1::GenerateReply> reply) {
  const auto found = calls_.find(id);
  if (found == calls_.end()) return;
  const std::shared_ptr<Call> call = found->second;
  if (!reply.ok()) {
    Cancel(id);
  } else if (reply->finish_reason() != v1::FINISH_REASON_UNSPECIFIED) {
    const v1::Usage& usage = reply->usage();
    v1::Usage& total = call->total;
    total.set_completion_tokens(total.completion_tokens() + usage.completion_tokens());
    total.set_reasoning_tokens(total.reasoning_tokens() + usage.reasoning_tokens());
    if (reply->index() % call->choices_per_prompt == 0) {
      total.set_prompt_tokens(total.prompt_tokens() + usage.prompt_tokens());
      total.set_cached_tokens(total.cached_tokens() + usage.cached_tokens());
    }
    Finished& finished = call->by_prompt[reply->index() / call->choices_per_prompt];
    finished.most_tokens = std::max(finished.most_tokens, usage.completion_tokens());
    if (++finished.count == call->choices_per_prompt) {
      requests_.metrics().OnPromptAnswered(finished.count, finished.most_tokens);
    }
    if (--call->unfinished == 0) {
      *reply->mutable_total_usage() = total;
      calls_.erase(found);
    }
  }
  call->on_reply(std::move(reply));
}

std::shared_ptr<CallTable::Call> CallTable::Remove(RequestId id) {
  auto entry = calls_.extract(id);
  return entry ? std::move(entry.mapped()) : nullptr;
}

}  // namespace conclave::frontend
