#include "text/chat/deepseek_prompt.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "text/chat/deepseek_fixed_text.h"
#include "text/parsers/call_syntax.h"

namespace conclave::text::deepseek {
namespace {

constexpr std::string_view kStartToken = "<｜begin▁of▁sentence｜>";
constexpr std::string_view kEndToken = "<｜end▁of▁sentence｜>";

const CallSyntax& CallsOf(Release release) {
  if (release == Release::kV32) return SyntaxOf(CallDialect::kDeepSeekV32);
  return SyntaxOf(release == Release::kV41 ? CallDialect::kDeepSeekV41 : CallDialect::kDeepSeekV4);
}

std::string EffortText(const Conversation& conversation) {
  const Effort effort = conversation.effort;
  if (!conversation.thinks) return "";
  if (conversation.release == Release::kV41) {
    return fmt::format("Reasoning Effort: {}{}", conversation.effort_percent, kAfterEffortPercent);
  }
  if (conversation.release == Release::kV4April) {
    return std::string(effort == Effort::kMax ? kGreatEffort : "");
  }
  if (effort == Effort::kLow) return "";
  return std::string(effort == Effort::kHigh ? kGreatEffort : kGreatestEffort);
}

// Whether the reasoning before the turn is of an earlier question.
bool BeginsQuestion(const Turn& turn, Release release) {
  if (release == Release::kV32) {
    return turn.asks() && !std::ranges::all_of(turn.parts, &Part::is_tool_result);
  }
  return turn.asks() || (release == Release::kV41 && turn.speaker == Speaker::kSystem);
}

// The release's encoder also drops the developer's turns before it, which would lose instructions.
size_t FirstTurnWithReasoning(const Conversation& conversation) {
  const std::vector<Turn>& turns = conversation.turns;
  if (!conversation.thinks) return turns.size();
  const auto keeps_all = [&](const Turn& turn) {
    return !turn.tools.empty() && conversation.release != Release::kV32;
  };
  const auto question = std::find_if(turns.rbegin(), turns.rend(), [&](const Turn& turn) {
    return BeginsQuestion(turn, conversation.release);
  });
  if (!conversation.drops_earlier_reasoning || std::ranges::any_of(turns, keeps_all) ||
      question == turns.rend()) {
    return 0;
  }
  return question.base() - 1 - turns.begin();
}

std::string ParameterText(const ParameterSyntax& tags, std::string_view name,
                          std::string_view after_name, std::string_view value) {
  return fmt::format("{}{}{}{}{}", tags.key_begin, name, after_name, value, tags.value_end);
}

std::string CallText(const CallSyntax& syntax, std::string_view name, std::string_view lines) {
  return fmt::format("{}{}{}{}\n{}", syntax.call_begin, name, syntax.name_end, lines,
                     syntax.call_end);
}

std::string BlockText(const CallSyntax& syntax, const std::vector<std::string>& calls) {
  return fmt::format("{}{}{}", syntax.block_begin.usual, fmt::join(calls, "\n"),
                     syntax.block_end.usual);
}

void WriteCalls(const std::vector<ToolCall>& calls, const CallSyntax& syntax, std::string& out) {
  if (calls.empty()) return;
  const ParameterSyntax& tags = syntax.parameter;
  std::vector<std::string> texts;
  for (const ToolCall& call : calls) {
    std::string lines;
    for (const auto& [name, value, is_string] : call.arguments) {
      if (!lines.empty()) lines += '\n';
      lines += ParameterText(tags, name, is_string ? tags.key_end : tags.json_key_end, value);
    }
    texts.push_back(CallText(syntax, call.name, lines));
  }
  out.append("\n\n").append(BlockText(syntax, texts));
}

void WriteToolsAndFormat(const Turn& turn, Release release, std::string& out) {
  if (!turn.tools.empty()) {
    out += ToolInstructions(release);
    for (const std::string& tool : turn.tools) out += tool + "\n";
    out += release == Release::kV32 ? kAfterToolsOfV32 : kAfterTools;
  }
  if (!turn.response_format.empty()) out.append(kBeforeResponseFormat).append(turn.response_format);
}

// All but the opening and the reasoning of a reply.
void WriteTurn(const Turn& turn, Release release, std::string& out) {
  if (turn.asks()) out += "<｜User｜>";
  if (turn.speaker == Speaker::kReminder) out += "<｜latest_reminder｜>";
  std::string_view separator;
  for (const Part& part : turn.parts) {
    out += std::exchange(separator, "\n\n");
    out += part.is_tool_result ? "<tool_result>" + part.text + "</tool_result>" : part.text;
  }
  WriteToolsAndFormat(turn, release, out);
  WriteCalls(turn.calls, CallsOf(release), out);
  if (turn.speaker == Speaker::kAssistant) out += kEndToken;
}

// What asks for the reply to `turn`. A task's token may take the place of the assistant's.
std::string Cue(const Turn& turn, bool reasons) {
  const std::string opening = reasons ? "<｜Assistant｜><think>" : "<｜Assistant｜></think>";
  if (turn.task.empty()) return opening;
  return (turn.task == "action" ? opening : "") + "<｜" + turn.task + "｜>";
}

// V4.1 has a token for the system's text, and the effort is the start of the first.
std::string WithSystemToken(std::string text) {
  return text.empty() ? text : text.insert(0, "<｜System｜>");
}

void WriteTurnsOfV4(const Conversation& conversation, std::string& out) {
  const size_t first_reasoned = FirstTurnWithReasoning(conversation);
  const std::vector<Turn>& turns = conversation.turns;
  const Release release = conversation.release;
  const auto write_system = [&](std::string text, const Turn& turn) {
    WriteTurn(turn, release, text);
    out += release == Release::kV41 ? WithSystemToken(std::move(text)) : text;
  };
  const Turn no_system{Speaker::kSystem};
  const bool has_system = turns[0].speaker == Speaker::kSystem;
  const Turn* previous = has_system ? turns.data() : &no_system;
  write_system(EffortText(conversation), *previous);

  bool cued = false;
  for (size_t index = has_system ? 1 : 0; index < turns.size(); ++index) {
    const Turn& turn = turns[index];
    const bool replies = turn.speaker == Speaker::kAssistant;
    // In V4, a reminder that follows a question comes inside the reply.
    const bool reminds = turn.speaker == Speaker::kReminder && release != Release::kV41;
    const bool reasons = index >= first_reasoned;
    const bool cues = !cued && (replies || (reminds && previous->asks()));
    if (cues) out += Cue(*previous, reasons);
    if (replies && reasons && previous->task.empty()) out += turn.reasoning + "</think>";
    if (turn.speaker == Speaker::kSystem) {
      write_system("", turn);
    } else {
      WriteTurn(turn, release, out);
    }
    cued = reminds && (cued || cues);
    previous = &turn;
  }
  const bool awaits_reply = previous->speaker != Speaker::kAssistant || !previous->task.empty();
  if (conversation.adds_generation_prompt && awaits_reply && !cued) {
    out += Cue(*previous, conversation.thinks);
  }
}

// What stands between a part of the user's turn and the opening of the reply's reasoning.
std::string_view CueOfV32(bool follows_result) {
  return follows_result ? "\n\n" : "<｜Assistant｜>";
}

// Each message is a turn of its own, as if the one before it had an empty reply. Results that stand
// together make one block, which is in no one's turn.
void WriteQuestionOfV32(const Turn& turn, std::string& out) {
  for (size_t index = 0; index < turn.parts.size(); ++index) {
    const Part& part = turn.parts[index];
    const bool follows_result = index > 0 && turn.parts[index - 1].is_tool_result;
    if (part.is_tool_result) {
      const bool is_last = index + 1 == turn.parts.size() || !turn.parts[index + 1].is_tool_result;
      out +=
          fmt::format("{}\n<result>{}</result>{}", follows_result ? "" : "\n\n<function_results>",
                      part.text, is_last ? "\n</function_results>" : "");
      continue;
    }
    if (index > 0) out.append(CueOfV32(follows_result)).append("</think>");
    out += "<｜User｜>";
    if (turn.speaker == Speaker::kDeveloper) {
      WriteToolsAndFormat(turn, Release::kV32, out);
      out += kBeforeDevelopersText;
    }
    out += part.text;
  }
}

void WriteTurnsOfV32(const Conversation& conversation, std::string& out) {
  const size_t first_reasoned = FirstTurnWithReasoning(conversation);
  const std::vector<Turn>& turns = conversation.turns;
  bool follows_result = false;
  for (size_t index = 0; index < turns.size(); ++index) {
    const Turn& turn = turns[index];
    if (turn.speaker == Speaker::kAssistant) {
      out += CueOfV32(follows_result);
      if (index >= first_reasoned) out.append("<think>").append(turn.reasoning);
      out += "</think>";
    }
    if (turn.asks()) {
      WriteQuestionOfV32(turn, out);
    } else {
      WriteTurn(turn, Release::kV32, out);
    }
    follows_result = turn.asks() && turn.parts.back().is_tool_result;
  }
  if (conversation.adds_generation_prompt && turns.back().speaker != Speaker::kAssistant) {
    out.append(CueOfV32(follows_result)).append(conversation.thinks ? "<think>" : "</think>");
  }
}

}  // namespace

std::string WritePrompt(const Conversation& conversation) {
  std::string out(kStartToken);
  if (conversation.release == Release::kV32) {
    WriteTurnsOfV32(conversation, out);
  } else {
    WriteTurnsOfV4(conversation, out);
  }
  return out;
}

std::string ToolInstructions(Release release) {
  const CallSyntax& syntax = CallsOf(release);
  const bool is_v32 = release == Release::kV32;
  const std::string name = is_v32 ? "$FUNCTION_NAME" : "$TOOL_NAME";
  const std::string parameter = ParameterText(syntax.parameter, "$PARAMETER_NAME",
                                              R"(" string="true|false">)", "$PARAMETER_VALUE");
  const std::string example = BlockText(
      syntax, {CallText(syntax, name, parameter + "\n..."), CallText(syntax, name + "2", "...")});
  return fmt::format(fmt::runtime(is_v32 ? kBeforeToolsOfV32 : kBeforeTools),
                     fmt::arg("tag", TrimSpaces(syntax.block_begin.usual)),
                     fmt::arg("example", example));
}

}  // namespace conclave::text::deepseek
