// Words a call's replies as a response of OpenAI's Responses API, or as its events.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "frontend/http/item_writer.h"
#include "frontend/http/responses_tools.h"

namespace conclave::frontend {

class ResponsesWriter final : public ItemWriter {
 public:
  struct Options {
    std::string id;
    std::string model_name;
    std::string echo;  // members of the response, as JSON
    ClientTools tools;
    bool packs_reasoning = false;
  };

  explicit ResponsesWriter(Options options);

  std::string Refusal(const absl::Status& error) const override;
  // Codex counts only events as signs of life, and not comments.
  std::string KeepAlive() override;
  std::string ErrorEvents(const absl::Status& error) override;

 private:
  // Takes the text of a custom tool out of its call's arguments, as they arrive.
  class InputText {
   public:
    // `arguments` are all so far. Returns what is new.
    std::string Advance(std::string_view arguments);
    // Whether another member has followed the text, whose key and value take four quotes.
    bool has_more_members() const { return quotes_ > 4; }

   private:
    size_t read_ = 0;
    int quotes_ = 0;
  };

  std::string Describe(const v1::GenerateReply& last) override;
  void OnFirstReply(const v1::GenerateReply& reply) override;
  void OnBegin(const ReplyItem& item) override;
  void OnMore(const ReplyItem& item, std::string_view piece) override;
  void OnEnd(const ReplyItem& item) override;
  void OnLastReply(const v1::GenerateReply& reply) override;

  // `last` is null while the response is in progress, and for one that has failed with `error`.
  void WriteResponse(const v1::GenerateReply* last, const absl::Status& error,
                     JsonWriter& json) const;
  void WriteItem(const ReplyItem& item, bool has_ended, JsonWriter& json) const;
  void WriteCall(const ReplyItem& item, bool has_ended, JsonWriter& json) const;
  // Half of a patch or a program would look whole, and a client would run it.
  bool IsWithheld(const ReplyItem& item) const;
  ClientTool ToolOf(const ReplyItem& call) const;
  std::string IdOfItem(const ReplyItem& item) const;
  // Such as "response.output_text". Empty for an item whose content is not streamed.
  std::string_view ContentEventOf(const ReplyItem& item) const;

  JsonWriter Event(std::string_view type);
  JsonWriter EventInItem(std::string_view type, const ReplyItem& item);
  void EmitResponse(std::string_view type, const v1::GenerateReply* last = nullptr,
                    const absl::Status& error = {});
  void EmitItem(const ReplyItem& item, bool has_ended);
  void EmitPart(const ReplyItem& item, bool has_ended);
  // Returns false if it has been opened before.
  bool Open();

  const Options options_;
  const int64_t created_;
  const std::string item_id_;  // what the ids of its items share
  int sequence_number_ = 0;
  InputText input_;
};

}  // namespace conclave::frontend
