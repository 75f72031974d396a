// Words one call's replies as OpenAI's completion or chat objects.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "conclave/v1/inference.pb.h"
#include "frontend/http/json_writer.h"
#include "frontend/http/reply_writer.h"

namespace conclave::frontend {

enum class OpenAiRoute : uint8_t { kCompletions, kChat };

// What the body says about the shape of the response.
struct ResponseOptions {
  OpenAiRoute route = OpenAiRoute::kCompletions;
  bool stream = false;
  bool include_usage = false;
  bool usage_in_every_chunk = false;
  bool echo = false;
  bool logprobs = false;
  bool prompt_logprobs = false;
  bool token_ids = false;
  bool tokens_as_ids = false;
};

class CompletionWriter final : public ReplyWriter {
 public:
  CompletionWriter(const ResponseOptions& options, std::string id, std::string model_name);

  std::string Whole(std::span<const v1::GenerateReply> choices, const v1::Usage& usage) override;
  std::string Events(const v1::GenerateReply& reply) override;
  std::string ErrorEvents(const absl::Status& error) override;

  // OpenAI's client needs a chat's choices to appear in order, but ranks answer in any. These empty
  // chunks open the choices before `index` that have had none, and go ahead of its Chunk.
  std::vector<std::string> OpenChoicesBefore(int index);
  // Each reply of a stream in turn.
  std::string Chunk(const v1::GenerateReply& reply);
  // The chunk with no choices that closes a stream when usage was asked for.
  std::string UsageChunk(const v1::Usage& usage) const;

 private:
  // What has been written of a choice.
  struct Progress {
    bool opened = false;  // with its role alone
    bool begun = false;
    int64_t text_offset = 0;
  };

  bool chat() const { return options_.route == OpenAiRoute::kChat; }
  // Leaves the object and its list of choices open.
  JsonWriter Begin() const;
  void WriteChoice(const v1::GenerateReply& reply, Progress& progress, JsonWriter& json) const;
  void WriteMessage(const v1::GenerateReply& reply, bool first, JsonWriter& json) const;
  void WritePromptDetails(const v1::GenerateReply& reply, JsonWriter& json) const;

  ResponseOptions options_;
  std::string id_;
  std::string model_name_;
  int64_t created_;
  std::vector<Progress> streamed_;  // by index
};

}  // namespace conclave::frontend
