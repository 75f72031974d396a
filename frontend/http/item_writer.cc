#include "frontend/http/item_writer.h"

#include <absl/strings/escaping.h>

#include "base/json_text.h"
#include "base/unicode.h"

namespace conclave::frontend {
namespace {

constexpr std::string_view kPackedPrefix = "conclave:";

}  // namespace

std::string ItemWriter::Whole(std::span<const v1::GenerateReply> choices,
                              const v1::Usage& /*usage*/) {
  Take(choices.front());
  return Describe(choices.front());
}

std::string ItemWriter::Events(const v1::GenerateReply& reply) {
  if (!std::exchange(streams_, true)) OnFirstReply(reply);
  Take(reply);
  if (reply.has_total_usage()) OnLastReply(reply);
  return TakeEvents();
}

// A reply has its reasoning, its text and its calls apart. Only the rest of an open call comes
// before the first two.
void ItemWriter::Take(const v1::GenerateReply& reply) {
  for (const v1::ToolCall& piece : reply.tool_calls()) {
    if (piece.id().empty() && last_is_open_ && items_.back().kind == ReplyItem::Kind::kCall) {
      Add(ReplyItem::Kind::kCall, piece.arguments());
    }
  }
  Add(ReplyItem::Kind::kReasoning, reply.reasoning());
  Add(ReplyItem::Kind::kText, reply.text());
  for (const v1::ToolCall& piece : reply.tool_calls()) {
    if (piece.id().empty()) continue;
    Begin({.kind = ReplyItem::Kind::kCall, .call_id = piece.id(), .name = piece.name()});
    Add(ReplyItem::Kind::kCall, piece.arguments());
  }
  if (!reply.has_total_usage()) return;
  // Clients look for an answer, and agents take a reply without one for a reason to ask again.
  const bool is_cut_off = reply.finish_reason() == v1::FINISH_REASON_LENGTH;
  if (items_.empty() || (!is_cut_off && items_.back().kind == ReplyItem::Kind::kReasoning)) {
    Begin({.kind = ReplyItem::Kind::kText});
  }
  End(is_cut_off);
}

void ItemWriter::Begin(ReplyItem item) {
  End(/*is_cut_off=*/false);
  item.index = static_cast<int>(items_.size());
  items_.push_back(std::move(item));
  last_is_open_ = true;
  if (streams_) OnBegin(items_.back());
}

void ItemWriter::Add(ReplyItem::Kind kind, std::string_view piece) {
  if (piece.empty()) return;
  if (!last_is_open_ || items_.back().kind != kind) Begin({.kind = kind});
  items_.back().text += piece;
  if (streams_) OnMore(items_.back(), piece);
}

void ItemWriter::End(bool is_cut_off) {
  if (!std::exchange(last_is_open_, false)) return;
  ReplyItem& item = items_.back();
  item.is_whole =
      item.kind == ReplyItem::Kind::kCall ? JsonText::Check(item.text).ok() : !is_cut_off;
  if (streams_) OnEnd(item);
}

JsonWriter ItemWriter::BeginEvent(std::string_view type) {
  event_type_ = type;
  JsonWriter event;
  event.BeginObject().Field("type", type);
  return event;
}

void ItemWriter::Emit(JsonWriter& event) {
  AppendEvent(event_type_, event.EndObject().Take(), events_);
}

std::string PackReasoning(std::string_view text) {
  return std::string(kPackedPrefix) + absl::Base64Escape({text.data(), text.size()});
}

std::optional<std::string> UnpackReasoning(std::string_view packed) {
  if (!packed.starts_with(kPackedPrefix)) return std::nullopt;
  packed.remove_prefix(kPackedPrefix.size());
  std::string text;
  if (!absl::Base64Unescape({packed.data(), packed.size()}, &text) || !IsUtf8(text)) {
    return std::nullopt;
  }
  return text;
}

}  // namespace conclave::frontend
