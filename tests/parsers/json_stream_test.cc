#include "text/parsers/json_stream.h"

#include <string>

#include <gtest/gtest.h>

namespace conclave::text {
namespace {

// The JSON, and after a bar the text that was not taken, if the value was not complete.
std::string Pass(std::string_view text) {
  JsonStream stream;
  std::string json;
  stream.Read(text, json);
  stream.End(json);
  return stream.complete() ? json : json + "|" + std::string(text);
}

TEST(JsonStreamTest, LeavesStrictJsonAlone) {
  for (const std::string json :
       {R"({ "a,b" : [ -1.50E+3, true, null, {}, [ ] ] ,"":"it's é\"\\\/\b\ud83d\ude00\u00e9" })",
        "123456789012345678901234567890", "\"\""}) {
    EXPECT_EQ(Pass(json), json);
  }
}

TEST(JsonStreamTest, MendsWhatModelsWrite) {
  EXPECT_EQ(Pass(R"({'a': ['"it\'s"', True, False, None,], })"),
            R"({"a": ["\"it's\"", true, false, null] })");
  EXPECT_EQ(Pass("\"a\nb\""), R"("a\nb")");
  EXPECT_EQ(Pass(R"("\d+ C:\users \x1b")"), R"("\\d+ C:\\users \u001b")");
  EXPECT_EQ(Pass(R"("\ud83d \ude00 \ud83d\ud83d\ude00\ud83d")"),
            R"("\ufffd \ufffd \ufffd\ud83d\ude00\ufffd")");
}

TEST(JsonStreamTest, LeavesWhatIsCutOffAsItIs) {
  for (const std::string text :
       {R"({"a": [{"b": "c)", R"({"a": 1, "b)", R"({"a": 12)", R"({"a": tr)", R"(["a\ud83d\ude)"}) {
    EXPECT_EQ(Pass(text), text + "|");
  }
}

TEST(JsonStreamTest, StopsAtWhatIsMalformed) {
  EXPECT_EQ(Pass(R"({"a": })"), R"({"a": |})");
  EXPECT_EQ(Pass(R"({"a"})"), R"({"a"|})");
  EXPECT_EQ(Pass("[1 2]"), "[1 |2]");
  EXPECT_EQ(Pass("[1}"), "[1|}");
  EXPECT_EQ(Pass("[,]"), "[|,]");
  EXPECT_EQ(Pass("[NaN]"), "[NaN|]");
  EXPECT_EQ(Pass(std::string(65, '[')), std::string(64, '[') + "|[");
}

}  // namespace
}  // namespace conclave::text
