// Words a call's replies as a message of Anthropic's Messages API, or as its events.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "frontend/http/item_writer.h"

namespace conclave::frontend {

std::string MessagesErrorBody(int http_status, std::string_view message);
std::string MessagesErrorBody(const absl::Status& error);

class MessagesWriter final : public ItemWriter {
 public:
  // With `omits_thinking`, the reasoning travels in its block's signature.
  MessagesWriter(std::string id, std::string model_name, bool omits_thinking)
      : id_(std::move(id)), model_name_(std::move(model_name)), omits_thinking_(omits_thinking) {}

  std::string Refusal(const absl::Status& error) const override { return MessagesErrorBody(error); }
  std::string KeepAlive() override;
  std::string ErrorEvents(const absl::Status& error) override;

 private:
  std::string Describe(const v1::GenerateReply& last) override;
  void OnFirstReply(const v1::GenerateReply& reply) override;
  void OnBegin(const ReplyItem& item) override;
  void OnMore(const ReplyItem& item, std::string_view piece) override;
  void OnEnd(const ReplyItem& item) override;
  void OnLastReply(const v1::GenerateReply& reply) override;

  // It has no content and no stop reason unless it `has_ended`.
  void WriteMessage(const v1::GenerateReply& reply, bool has_ended, JsonWriter& json) const;
  void WriteBlock(const ReplyItem& item, bool has_ended, JsonWriter& json) const;
  void WriteStop(const v1::GenerateReply& last, JsonWriter& json) const;
  std::string SignatureOf(const ReplyItem& reasoning) const;
  void EmitDelta(const ReplyItem& item, std::string_view type, std::string_view member,
                 std::string_view text);

  const std::string id_;
  const std::string model_name_;
  const bool omits_thinking_;
};

}  // namespace conclave::frontend
