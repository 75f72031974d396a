// Reads a reply whole and byte by byte, and says what is expected of that.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include <gtest/gtest.h>

#include "tests/parsers/sample_replies.h"

namespace conclave::text {

inline OutputParser::Options With(CallDialect dialect, ReplyStart start = ReplyStart::kContent) {
  return {.start = start, .dialect = dialect, .tools = SampleTools()};
}

inline Reading Read(const OutputParser::Options& options, std::string_view text) {
  Reading whole = ReadChunks(options, {text});
  EXPECT_EQ(ReadChunks(options, Bytes(text)), whole) << text;
  return whole;
}

inline Reading Prose(std::string reasoning, std::string content) {
  return {{std::move(reasoning), std::move(content)}};
}

inline Reading Call(std::string name, std::string arguments, std::string content = "") {
  return {{"", std::move(content), {{0, std::move(name), std::move(arguments)}}}};
}

inline Reading Broken(Reading reading) {
  reading.broken = true;
  return reading;
}

}  // namespace conclave::text
