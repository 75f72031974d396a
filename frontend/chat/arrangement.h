// Puts a conversation into the shapes that a chat template takes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "base/json.h"
#include "conclave/v1/inference.pb.h"
#include "text/parsers/output_format.h"

namespace conclave::frontend {

// Mistral's templates refuse the id of a call unless it has this length.
inline constexpr size_t kShortCallIdBytes = 9;

// How a template takes the content of one role's messages.
struct ContentShape {
  bool takes_string = true;       // if not, even a lone text is a list of parts
  bool takes_many_parts = false;  // if not, several texts are joined by line breaks
};

// What holds for every conversation with one template. The defaults suit most.
struct TemplateShapes {
  std::map<std::string, ContentShape, std::less<>> content;  // by role
  bool knows_developer = false;                              // if not, that role is "system"
  bool arguments_as_string = false;
  bool null_content_with_calls = false;  // for an empty one
  bool short_call_ids = false;           // see kShortCallIdBytes
  bool shows_tools = true;
  bool misplaces_late_system = false;   // it moves one to the start, or runs it into the user's
  bool insists_on_turns = false;        // it refuses two messages of the user's in a row
  bool reads_typescript_tools = false;  // see DeclareInTypeScript
  // It needs NameToolsInCallIds, and tools whose keys are sorted, as its own tokenizer has them.
  bool is_kimi = false;
  // It needs SeparateCalls and a description of each tool, and reads reasoning from `thinking`.
  bool is_harmony = false;
  // The model expects a token that a client spells to be ordinary text. See Tokenizer::Escape.
  bool escapes_text = false;
};

// What is rewritten in one conversation, because the template would lose or refuse it. Each kind
// goes from the least change to the most.
struct Rewrites {
  enum class System : uint8_t {
    kAsGiven,
    kJoined,    // the leading messages are one, and later ones are the user's
    kFromUser,  // all are the user's
  };
  enum class Calls : uint8_t {
    kAsGiven,
    kInContent,        // in the model's dialect
    kWithUserResults,  // the same, and the results come from the user
  };

  System system = System::kAsGiven;
  Calls calls = Calls::kAsGiven;
  bool describes_tools = false;  // in the system message, in place of the variable
};

// It is put behind a message that the reply continues, for the prompt to be cut there. Its last
// space shows whether the template trims messages.
inline constexpr std::string_view kCutMark = "CONTINUATION_BEGINS_HERE ";

// The template's variables `messages` and, if it is given any, `tools`. The error is for a tool
// whose parameters are no JSON object.
absl::StatusOr<OrderedJson> Arrange(const v1::Chat& chat, const TemplateShapes& shapes,
                                    Rewrites rewrites, text::CallDialect dialect);

// As the client wrote them, but "{}" if there are none.
std::string ArgumentsOf(const v1::ToolCall& call);
// All of a message's texts, joined by line breaks.
std::string TextOf(const v1::ChatMessage& message);

}  // namespace conclave::frontend
