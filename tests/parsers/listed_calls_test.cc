// Granite's, Llama 3's and Mistral's calls, whose markers a model may leave out or that have none.

#include <string>

#include <gtest/gtest.h>

#include "tests/parsers/reading.h"

namespace conclave::text {
namespace {

using enum CallDialect;

TEST(ListedCallsTest, ReadsWhatGraniteWrites) {
  // The first and the last are granite-3.1-1b-a400m-instruct's.
  for (const char* text :
       {R"(<tool_call>[{"arguments": {"days":1}, "name": "book"}])",
        R"(<|tool_call|> [ {"name": "book", "arguments": {"days":1}} ])",
        R"(<|tool_call|>{"name": "book", "arguments": {"days":1}})",
        "<tool_call>\n[{\"name\": \"book\", \"arguments\": {\"days\":1}}]\n</tool_call>",
        R"([{"name": "book", "arguments": {"days":1}}])"}) {
    EXPECT_EQ(Read(With(kGranite), text), Call("book", R"({"days":1})")) << text;
  }
}

TEST(ListedCallsTest, ReadsWhatLlamaWrites) {
  for (const char* text : {R"({"name": "book", "parameters": {"days":1}})",
                           R"(<|python_tag|>{"name": "book", "arguments": {"days":1}};)",
                           R"( {"type": "function", "name": "book", "parameters": {"days":1}})"}) {
    EXPECT_EQ(Read(With(kLlama3), text), Call("book", R"({"days":1})")) << text;
  }
  const std::string now = R"({"name": "now", "parameters": {}})";
  for (const char* separator : {"; ", "\n", ", "}) {
    EXPECT_EQ(Read(With(kLlama3), now + separator + now).output.calls.size(), 2) << separator;
  }
  EXPECT_EQ(Read(With(kLlama3), now + "\nDone."), Call("now", "{}", "Done."));
  EXPECT_EQ(Read(With(kLlama3), "So: <|python_tag|>" + now), Call("now", "{}", "So:"));
}

TEST(ListedCallsTest, ReadsWhatMistralWrites) {
  const Reading booking = Call("book", R"({"days": 1})");
  EXPECT_EQ(Read(With(kMistralList),
                 R"([TOOL_CALLS] [{"name": "book", "arguments": {"days": 1}, "id": "a1B2c3D4e"}])"),
            booking);
  EXPECT_EQ(Read(With(kMistral), R"([TOOL_CALLS]book[CALL_ID]a1B2c3D4e[ARGS]{"days": 1})"),
            booking);
  EXPECT_EQ(Read(With(kMistral), "See [1] and [TOOL]."), Prose("", "See [1] and [TOOL]."));
}

TEST(ListedCallsTest, WithoutAMarkerOnlyAnOfferedToolAtTheStartIsACall) {
  for (const CallDialect dialect : {kGranite, kLlama3, kMistralList}) {
    for (const std::string text :
         {R"({"name": "Ana", "arguments": {"a": 1}})", R"([{"name": "Ana", "parameters": {}}])",
          R"({"sky": "blue"})", "[1, 2]", "{", "[", R"(Like {"name": "now", "arguments": {}})"}) {
      EXPECT_EQ(Read(With(dialect), text), Prose("", text));
    }
  }
  EXPECT_EQ(Read(With(kGranite), R"(<|tool_call|>[{"name": "other", "arguments": {}}])"),
            Call("other", "{}"));
}

TEST(ListedCallsTest, ArgumentsThatCloseTooEarlyStayOpen) {
  EXPECT_TRUE(
      Read(With(kLlama3), R"({"name": "book", "parameters": {"a": 1}, "days": 2}})").broken);
  EXPECT_TRUE(
      Read(With(kGranite), R"([{"name": "book", "arguments": {"a": 1}}, "days": 2}}])").broken);
  EXPECT_TRUE(Read(With(kMistral), R"([TOOL_CALLS]book[ARGS]{"a": 1}, "days": 2})").broken);
}

TEST(ListedCallsTest, ATemplateShowsItsDialect) {
  EXPECT_EQ(DialectShownBy("<|start_of_role|> respond with <|tool_call|>"), kGranite);
  EXPECT_EQ(DialectShownBy("<|start_of_role|> <tool_call></tool_call>"), kHermes);
  EXPECT_EQ(DialectShownBy(R"(<|start_header_id|> {{- '"parameters": ' }})"), kLlama3);
  EXPECT_EQ(DialectShownBy("<|start_header_id|>"), std::nullopt);
  EXPECT_EQ(DialectShownBy("[AVAILABLE_TOOLS] [TOOL_CALLS]"), kMistralList);
  EXPECT_EQ(ChooseOutputFormat({"mistral"}, "[TOOL_CALLS] [ARGS]").value().dialect, kMistral);
}

}  // namespace
}  // namespace conclave::text
