#include "text/chat/deepseek_v4_prompt.h"

#include <algorithm>
#include <functional>
#include <utility>

#include <fmt/core.h>

#include "text/chat/deepseek_v4_fixed_text.h"

namespace conclave::text::deepseek_v4 {
namespace {

std::string_view EffortText(Effort effort, Release release) {
  if (release == Release::kApril) return effort == Effort::kMax ? kGreatEffort : "";
  if (effort == Effort::kLow) return "";
  return effort == Effort::kHigh ? kGreatEffort : kGreatestEffort;
}

// The release's encoder also drops the developer's turns before it, which would lose instructions.
size_t FirstTurnWithReasoning(const Conversation& conversation) {
  const std::vector<Turn>& turns = conversation.turns;
  if (!conversation.thinks) return turns.size();
  const auto has_tools = [](const Turn& turn) { return !turn.tools.empty(); };
  const auto question = std::find_if(turns.rbegin(), turns.rend(), std::mem_fn(&Turn::asks));
  if (!conversation.drops_earlier_reasoning || std::ranges::any_of(turns, has_tools) ||
      question == turns.rend()) {
    return 0;
  }
  return question.base() - 1 - turns.begin();
}

void WriteCalls(const std::vector<ToolCall>& calls, std::string& out) {
  if (calls.empty()) return;
  out += "\n\n<｜DSML｜tool_calls>\n";
  for (const ToolCall& call : calls) {
    out += "<｜DSML｜invoke name=\"" + call.name + "\">\n";
    for (const auto& [name, value, is_string] : call.arguments) {
      out += fmt::format("<｜DSML｜parameter name=\"{}\" string=\"{}\">{}</｜DSML｜parameter>\n",
                         name, is_string, value);
    }
    out += call.arguments.empty() ? "\n</｜DSML｜invoke>\n" : "</｜DSML｜invoke>\n";
  }
  out += "</｜DSML｜tool_calls>";
}

// All but the opening and the reasoning of a reply.
void WriteTurn(const Turn& turn, std::string& out) {
  if (turn.asks()) out += "<｜User｜>";
  if (turn.speaker == Speaker::kReminder) out += "<｜latest_reminder｜>";
  std::string_view separator;
  for (const Part& part : turn.parts) {
    out += std::exchange(separator, "\n\n");
    out += part.is_tool_result ? "<tool_result>" + part.text + "</tool_result>" : part.text;
  }
  if (!turn.tools.empty()) {
    out += kBeforeTools;
    for (const std::string& tool : turn.tools) out += tool + "\n";
    out += kAfterTools;
  }
  if (!turn.response_format.empty()) out.append(kBeforeResponseFormat).append(turn.response_format);
  WriteCalls(turn.calls, out);
  if (turn.speaker == Speaker::kAssistant) out += "<｜end▁of▁sentence｜>";
}

// What asks for the reply to `turn`. A task's token may take the place of the assistant's.
std::string Cue(const Turn& turn, bool reasons) {
  const std::string opening = reasons ? "<｜Assistant｜><think>" : "<｜Assistant｜></think>";
  if (turn.task.empty()) return opening;
  return (turn.task == "action" ? opening : "") + "<｜" + turn.task + "｜>";
}

}  // namespace

std::string WritePrompt(const Conversation& conversation, Release release) {
  const size_t first_reasoned = FirstTurnWithReasoning(conversation);
  const std::vector<Turn>& turns = conversation.turns;
  std::string out = "<｜begin▁of▁sentence｜>";
  if (conversation.thinks) out += EffortText(conversation.effort, release);

  const Turn start{Speaker::kSystem};
  const Turn* previous = &start;
  bool cued = false;
  for (size_t index = 0; index < turns.size(); ++index) {
    const Turn& turn = turns[index];
    const bool replies = turn.speaker == Speaker::kAssistant;
    const bool reminds = turn.speaker == Speaker::kReminder;
    const bool reasons = index >= first_reasoned;
    // A reminder that follows a question comes inside the reply.
    const bool cues = !cued && (replies || (reminds && previous->asks()));
    if (cues) out += Cue(*previous, reasons);
    if (replies && reasons && previous->task.empty()) out += turn.reasoning + "</think>";
    WriteTurn(turn, out);
    cued = reminds && (cued || cues);
    previous = &turn;
  }
  const bool awaits_reply = previous->speaker != Speaker::kAssistant || !previous->task.empty();
  if (conversation.adds_generation_prompt && awaits_reply && !cued) {
    out += Cue(*previous, conversation.thinks);
  }
  return out;
}

}  // namespace conclave::text::deepseek_v4
