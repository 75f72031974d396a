#include "text/parsers/call_syntax.h"

namespace conclave::text {
namespace {

constexpr CallSyntax kHermes = {.block_begin = {"<tool_call>\n"},
                                .call_begin = R"({"name": ")",
                                .name_end = R"(", "arguments": )",
                                .call_end = "}",
                                .block_end = {"\n</tool_call>"},
                                .call_is_object = true};

constexpr CallSyntax kQwen3Coder = {.block_begin = {"<tool_call>\n"},
                                    .call_begin = "<function=",
                                    .name_end = ">\n",
                                    .call_end = "</function>",
                                    .block_end = {"\n</tool_call>"},
                                    .schema_style = "qwen_xml",
                                    .parameter = {.key_begin = "<parameter=",
                                                  .key_end = ">",
                                                  .value_end = "</parameter>",
                                                  .value_has_own_lines = true}};

constexpr CallSyntax Glm(std::string_view line_end) {
  return {.call_begin = "<tool_call>",
          .name_end = line_end,
          .call_end = "</tool_call>",
          .separator = line_end,
          .schema_style = "glm_xml",
          .parameter = {.key_begin = "<arg_key>",
                        .key_end = "</arg_key>\n<arg_value>",
                        .value_end = "</arg_value>"}};
}

constexpr CallSyntax kDeepSeekV3 = {.block_begin = {"<｜tool▁calls▁begin｜>"},
                                    .call_begin = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
                                    .name_end = "\n```json\n",
                                    .call_end = "\n```<｜tool▁call▁end｜>",
                                    .block_end = {"<｜tool▁calls▁end｜>"},
                                    .calls_share_block = true};

constexpr CallSyntax kDeepSeekV31 = {.block_begin = kDeepSeekV3.block_begin,
                                     .call_begin = "<｜tool▁call▁begin｜>",
                                     .name_end = "<｜tool▁sep｜>",
                                     .call_end = "<｜tool▁call▁end｜>",
                                     .block_end = kDeepSeekV3.block_end,
                                     .separator = "",
                                     .calls_share_block = true};

constexpr CallSyntax Dsml(std::string_view block_begin, std::string_view block_end) {
  return {.block_begin = {block_begin},
          .call_begin = "<｜DSML｜invoke name=\"",
          .name_end = "\">\n",
          .call_end = "</｜DSML｜invoke>",
          .block_end = {block_end},
          .calls_share_block = true,
          .block_ends_reasoning = true,
          .schema_style = "deepseek_xml",
          .parameter = {.key_begin = "<｜DSML｜parameter name=\"",
                        .key_end = R"(" string="true">)",
                        .json_key_end = R"(" string="false">)",
                        .value_end = "</｜DSML｜parameter>"}};
}

// The model writes V4's name for the block at times.
constexpr CallSyntax kDeepSeekV41 = {
    .block_begin = {"<｜DSML｜ calls>\n", "<｜DSML｜ tool_calls>\n"},
    .call_begin = "<｜DSML｜ invoke name=\"",
    .name_end = "\">\n",
    .call_end = "</｜DSML｜ invoke>",
    .block_end = {"\n</｜DSML｜ calls>", "\n</｜DSML｜ tool_calls>"},
    .calls_share_block = true,
    .block_ends_reasoning = true,
    .schema_style = "deepseek_v4_1_xml",
    .parameter = {.key_begin = "<｜DSML｜ parameter name=\"",
                  .key_end = R"(" string="true">)",
                  .json_key_end = R"(" string="false">)",
                  .value_end = "</｜DSML｜ parameter>"}};

constexpr CallSyntax kKimiK2 = {.block_begin = {"<|tool_calls_section_begin|>"},
                                .call_begin = "<|tool_call_begin|>",
                                .name_prefix = "functions.",
                                .name_end = "<|tool_call_argument_begin|>",
                                .name_end_pattern = R"(^:\d{1,5}<\|tool_call_argument_begin\|>$)",
                                .call_end = "<|tool_call_end|>",
                                .block_end = {"<|tool_calls_section_end|>"},
                                .separator = "",
                                .calls_share_block = true,
                                .block_ends_reasoning = true,
                                .numbers_calls = true};

constexpr CallSyntax kMiniMaxM2 = {
    .block_begin = {"<minimax:tool_call>\n"},
    .call_begin = "<invoke name=\"",
    .name_end = "\">\n",
    .call_end = "</invoke>",
    .block_end = {"\n</minimax:tool_call>"},
    .calls_share_block = true,
    .block_ends_reasoning = true,
    .schema_style = "minimax_xml",
    .parameter = {
        .key_begin = "<parameter name=\"", .key_end = "\">", .value_end = "</parameter>"}};

constexpr CallSyntax kGemma4 = {.call_begin = "<|tool_call>call:",
                                .call_end = "<tool_call|>",
                                .separator = "",
                                .block_ends_reasoning = true,
                                .further_name_stops = "{",
                                .has_gemma_values = true,
                                .schema_style = "gemma4"};

constexpr CallSyntax JsonList(Spellings marker) {
  return {.block_begin = marker,
          .list_begin = "[",
          .call_begin = kHermes.call_begin,
          .name_end = kHermes.name_end,
          .call_end = "}",
          .block_end = {"]", "</tool_call>"},
          .separator = ", ",
          .calls_share_block = true,
          .call_is_object = true};
}

constexpr CallSyntax kLlama3 = {.block_begin = {"", "<|python_tag|>"},
                                .call_begin = kHermes.call_begin,
                                .name_end = R"(", "parameters": )",
                                .call_end = "}",
                                .separator = "; ",
                                .calls_share_block = true,
                                .call_is_object = true};

constexpr CallSyntax kMistral = {.call_begin = "[TOOL_CALLS]",
                                 .id_begin = "[CALL_ID]",
                                 .name_end = "[ARGS]",
                                 .separator = "",
                                 .block_ends_reasoning = true,
                                 .further_name_stops = "["};

// The channel may also follow the name. A call ends the reply, so the separator is seen only in a
// chat's history.
constexpr CallSyntax kHarmony = {
    .call_begin = "<|channel|>commentary to=",
    .name_prefix = "functions.",
    .name_end = " <|constrain|>json<|message|>",
    .name_end_pattern =
        R"(^(<\|channel\|>commentary)?( ?<\|constrain\|>json| json)?<\|message\|>$)",
    .call_end = "<|call|>",
    .separator = "<|start|>assistant",
    .further_name_stops = "{"};

// In the order of CallDialect.
constexpr CallSyntax kSyntaxes[] = {
    kHermes,
    kQwen3Coder,
    Glm("\n"),
    Glm(""),
    kDeepSeekV3,
    kDeepSeekV31,
    Dsml("<｜DSML｜function_calls>\n", "\n</｜DSML｜function_calls>"),
    Dsml("<｜DSML｜tool_calls>\n", "\n</｜DSML｜tool_calls>"),
    kDeepSeekV41,
    kKimiK2,
    kMiniMaxM2,
    kGemma4,
    JsonList({"<|tool_call|>", "<tool_call>"}),
    kLlama3,
    JsonList({"[TOOL_CALLS]"}),
    kMistral,
    kHarmony};

}  // namespace

std::span<const CallSyntax> AllSyntaxes() { return kSyntaxes; }

const CallSyntax& SyntaxOf(CallDialect dialect) { return kSyntaxes[static_cast<size_t>(dialect)]; }

}  // namespace conclave::text
