// A chat template's variables, checked and gathered into the turns of DeepSeek's encodings.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "base/json.h"

namespace conclave::text::deepseek {

// V4's two releases differ in the paragraph that each effort adds.
enum class Release : uint8_t { kV32, kV4April, kV40731, kV41 };

struct Argument {
  std::string name;
  std::string value;  // JSON, unless it is a string
  bool is_string = false;
};

struct ToolCall {
  std::string id;
  std::string name;
  std::vector<Argument> arguments;
};

struct Part {
  std::string text;
  bool is_tool_result = false;
  std::string call_id;
};

// Tools have no turn of their own: their results are parts of the user's.
enum class Speaker : uint8_t { kSystem, kReminder, kUser, kDeveloper, kAssistant };

struct Turn {
  Speaker speaker = Speaker::kUser;
  std::vector<Part> parts;  // tool results are in the order of their calls
  std::string reasoning;
  std::vector<ToolCall> calls;
  std::vector<std::string> tools;  // the JSON of each
  std::string response_format;     // JSON, or empty
  std::string task;                // the name of a quick instruction, or empty

  bool asks() const { return speaker == Speaker::kUser || speaker == Speaker::kDeveloper; }
};

enum class Effort : uint8_t { kLow, kHigh, kMax };

struct Conversation {
  Release release = Release::kV4April;
  std::vector<Turn> turns;  // at least one
  bool thinks = true;
  Effort effort = Effort::kHigh;  // V4's
  int effort_percent = 75;        // V4.1's
  bool drops_earlier_reasoning = true;
  bool adds_generation_prompt = true;
};

// The error is kInvalidArgument, and names the field at fault. JSON is written as Python writes it.
absl::StatusOr<Conversation> ReadConversation(const OrderedJson& variables, Release release);

}  // namespace conclave::text::deepseek
