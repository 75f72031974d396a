// One reply in every dialect, and the means to read replies.
#pragma once

#include <algorithm>
#include <memory>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include <absl/strings/str_replace.h>

#include "base/json_scan.h"
#include "text/parsers/output_parser.h"

namespace conclave::text {

inline std::shared_ptr<const ToolSet> SampleTools() {
  static const auto tools = *ToolSet::Create({{"book", R"({
      "type": "object", "required": ["city", "days"], "additionalProperties": false,
      "properties": {"city": {"enum": ["são paulo", "10"]},
                     "days": {"type": "integer", "minimum": 1, "maximum": 30},
                     "note": {"type": "string"},
                     "seats": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
                     "fare": {"anyOf": [{"enum": ["low"]}, {"type": "null"}]}}})"},
                                              {"now", ""}});
  return tools;
}

struct SampleReply {
  CallDialect dialect;
  std::string text;
};

// Each is these two calls, as the model's chat template writes them.
inline const std::vector<CallPiece> kSampleCalls = {
    {0, "book", R"({"city": "são paulo", "days": 12, "note": "7", "seats": [true, false]})"},
    {1, "now", "{}"}};

inline std::string DsmlReply(const std::string& block) {
  return "\n\n<｜DSML｜" + block + R"(>
<｜DSML｜invoke name="book">
<｜DSML｜parameter name="city" string="true">são paulo</｜DSML｜parameter>
<｜DSML｜parameter name="days" string="false">12</｜DSML｜parameter>
<｜DSML｜parameter name="note" string="true">7</｜DSML｜parameter>
<｜DSML｜parameter name="seats" string="false">[true, false]</｜DSML｜parameter>
</｜DSML｜invoke>
<｜DSML｜invoke name="now">

</｜DSML｜invoke>
</｜DSML｜)" +
         block + ">";
}

inline std::string SampleObjects(const std::string& key, const std::string& separator) {
  return R"({"name": "book", ")" + key + "\": " + kSampleCalls[0].arguments + "}" + separator +
         R"({"name": "now", ")" + key + "\": {}}";
}

inline const std::vector<SampleReply> kSampleReplies = {
    {CallDialect::kHermes,
     "<tool_call>\n{\"name\": \"book\", \"arguments\": " + kSampleCalls[0].arguments +
         "}\n</tool_call>\n<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>"},
    {CallDialect::kQwen3Coder,
     "<tool_call>\n<function=book>\n<parameter=city>\nsão paulo\n</parameter>\n"
     "<parameter=days>\n12\n</parameter>\n<parameter=note>\n7\n</parameter>\n"
     "<parameter=seats>\n[true, false]\n</parameter>\n</function>\n</tool_call>\n"
     "<tool_call>\n<function=now>\n</function>\n</tool_call>"},
    {CallDialect::kGlm45,
     "\n<tool_call>book\n<arg_key>city</arg_key>\n<arg_value>são paulo</arg_value>\n"
     "<arg_key>days</arg_key>\n<arg_value>12</arg_value>\n"
     "<arg_key>note</arg_key>\n<arg_value>7</arg_value>\n"
     "<arg_key>seats</arg_key>\n<arg_value>[true, false]</arg_value>\n</tool_call>\n"
     "<tool_call>now\n</tool_call>"},
    {CallDialect::kGlm47,
     "<tool_call>book<arg_key>city</arg_key><arg_value>são paulo</arg_value>"
     "<arg_key>days</arg_key><arg_value>12</arg_value>"
     "<arg_key>note</arg_key><arg_value>7</arg_value>"
     "<arg_key>seats</arg_key><arg_value>[true, false]</arg_value></tool_call>"
     "<tool_call>now</tool_call>"},
    {CallDialect::kDeepSeekV3,
     "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>book\n```json\n" +
         kSampleCalls[0].arguments +
         "\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n"
         "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"},
    {CallDialect::kDeepSeekV31, "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>book<｜tool▁sep｜>" +
                                    kSampleCalls[0].arguments +
                                    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>now<｜tool▁sep｜>{}"
                                    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>"},
    {CallDialect::kDeepSeekV32, DsmlReply("function_calls")},
    {CallDialect::kDeepSeekV4, DsmlReply("tool_calls")},
    {CallDialect::kDeepSeekV41, absl::StrReplaceAll(DsmlReply("calls"), {{"DSML｜", "DSML｜ "}})},
    {CallDialect::kKimiK2,
     "<|tool_calls_section_begin|><|tool_call_begin|>functions.book:0<|tool_call_argument_begin|>" +
         kSampleCalls[0].arguments +
         "<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}"
         "<|tool_call_end|><|tool_calls_section_end|>"},
    {CallDialect::kMiniMaxM2, R"(<minimax:tool_call>
<invoke name="book">
<parameter name="city">são paulo</parameter>
<parameter name="days">12</parameter>
<parameter name="note">7</parameter>
<parameter name="seats">[true, false]</parameter>
</invoke>
<invoke name="now">
</invoke>
</minimax:tool_call>)"},
    {CallDialect::kGemma4,
     R"(<|tool_call>call:book{city:<|"|>são paulo<|"|>,days:12,note:<|"|>7<|"|>,seats:[true,false]})"
     "<tool_call|><|tool_call>call:now{}<tool_call|>"},
    {CallDialect::kGranite, "<|tool_call|>[" + SampleObjects("arguments", ", ") + "]"},
    {CallDialect::kMistralList, "[TOOL_CALLS][" + SampleObjects("arguments", ", ") + "]"},
    {CallDialect::kMistral,
     "[TOOL_CALLS]book[ARGS]" + kSampleCalls[0].arguments + "[TOOL_CALLS]now[ARGS]{}"}};

// It has no marker, so no text can come before it.
inline const SampleReply kLlamaReply = {CallDialect::kLlama3, SampleObjects("parameters", "; ")};

inline bool EndsReasoningByACall(CallDialect dialect) {
  return (dialect >= CallDialect::kDeepSeekV32 && dialect <= CallDialect::kGemma4) ||
         dialect == CallDialect::kMistral;
}

// The same calls after some reasoning. A model stops at the first, unless it is told to ignore
// that.
inline const SampleReply kHarmonyReply = {
    CallDialect::kHarmony,
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
    "to=functions.book <|constrain|>json<|message|>" +
        kSampleCalls[0].arguments +
        "<|call|><|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}"};

inline std::vector<SampleReply> AllSampleReplies() {
  std::vector<SampleReply> replies = kSampleReplies;
  replies.insert(replies.end(), {kLlamaReply, kHarmonyReply});
  return replies;
}

struct Reading {
  ParsedOutput output;
  bool broken = false;

  bool operator==(const Reading&) const = default;
};

inline std::ostream& operator<<(std::ostream& out, const CallPiece& call) {
  return out << call.index << ":" << call.name << call.arguments;
}

inline std::ostream& operator<<(std::ostream& out, const Reading& reading) {
  out << "reasoning [" << reading.output.reasoning << "] content [" << reading.output.content
      << "]";
  for (const CallPiece& call : reading.output.calls) out << " " << call;
  return out << (reading.broken ? " broken" : "");
}

inline Reading ReadChunks(const OutputParser::Options& options,
                          const std::vector<std::string_view>& chunks) {
  OutputParser parser(options);
  Reading reading;
  for (const std::string_view chunk : chunks) parser.Push(chunk, reading.output);
  parser.Finish(reading.output);
  reading.broken = parser.has_broken_call();
  return reading;
}

inline bool IsJson(std::string_view text) {
  return ScanJson(text, [](const JsonEvent&) { return absl::OkStatus(); }).ok();
}

// Every call's arguments open an object, and some are not JSON exactly if a call is broken.
inline bool OnlyBrokenCallsAreOpen(const Reading& reading) {
  const std::vector<CallPiece>& calls = reading.output.calls;
  return std::ranges::all_of(
             calls, [](const CallPiece& call) { return call.arguments.starts_with('{'); }) &&
         std::ranges::all_of(calls, IsJson, &CallPiece::arguments) != reading.broken;
}

inline std::vector<std::string_view> Bytes(std::string_view text) {
  std::vector<std::string_view> bytes;
  bytes.reserve(text.size());
  for (const char& byte : text) bytes.emplace_back(&byte, 1);
  return bytes;
}

}  // namespace conclave::text
