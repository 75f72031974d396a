// The Responses and Messages APIs give a reply as a list of items, of which a stream has one open
// at a time.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "frontend/http/json_writer.h"
#include "frontend/http/reply_writer.h"

namespace conclave::frontend {

struct ReplyItem {
  enum class Kind : uint8_t { kReasoning, kText, kCall };

  Kind kind = Kind::kText;
  int index = 0;
  std::string text;  // or a call's arguments
  std::string call_id;
  std::string name;
  // Once it has ended: false if it was cut off, or is a call that went wrong.
  bool is_whole = false;
};

// For calls of one choice.
class ItemWriter : public ReplyWriter {
 public:
  std::string Whole(std::span<const v1::GenerateReply> choices, const v1::Usage& usage) final;
  std::string Events(const v1::GenerateReply& reply) final;

 protected:
  // The body, once all items have ended.
  virtual std::string Describe(const v1::GenerateReply& last) = 0;

  // These are called only in a stream, and emit its events. OnMore's item has the piece already.
  virtual void OnFirstReply(const v1::GenerateReply& reply) = 0;
  virtual void OnBegin(const ReplyItem& item) = 0;
  virtual void OnMore(const ReplyItem& item, std::string_view piece) = 0;
  virtual void OnEnd(const ReplyItem& item) = 0;
  virtual void OnLastReply(const v1::GenerateReply& reply) = 0;

  // An event's object, left open after its type. Emit closes it.
  JsonWriter BeginEvent(std::string_view type);
  void Emit(JsonWriter& event);
  std::string TakeEvents() { return std::exchange(events_, {}); }

  const std::vector<ReplyItem>& items() const { return items_; }
  // Whether OnFirstReply has been called.
  bool streams() const { return streams_; }

 private:
  void Take(const v1::GenerateReply& reply);
  void Begin(ReplyItem item);
  void Add(ReplyItem::Kind kind, std::string_view piece);
  void End(bool is_cut_off);

  bool streams_ = false;
  std::vector<ReplyItem> items_;
  bool last_is_open_ = false;
  std::string event_type_;
  std::string events_;
};

// Both APIs have an opaque field, in which a client hands back reasoning that it did not read.
// Nothing is secret from that client, so the text is only encoded.
std::string PackReasoning(std::string_view text);
// Empty if another server made it.
std::optional<std::string> UnpackReasoning(std::string_view packed);

}  // namespace conclave::frontend
