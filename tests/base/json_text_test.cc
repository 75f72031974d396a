#include "base/json_text.h"

#include <random>
#include <string>
#include <vector>

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "tests/status_expectations.h"

namespace conclave {
namespace {

OrderedJson TreeOf(const JsonText& value) {
  if (value.is_string()) return value.String();
  if (!value.is_array() && !value.is_object()) return OrderedJson::parse(value.text());
  OrderedJson tree = value.is_array() ? OrderedJson::array() : OrderedJson::object();
  JsonText::Children children = value.children();
  while (const std::optional<JsonText> child = children.Next()) {
    if (value.is_array()) tree.push_back(TreeOf(*child));
    if (value.is_object()) tree[child->String()] = TreeOf(children.Next().value());
  }
  return tree;
}

size_t ValuesIn(const OrderedJson& tree) {
  size_t count = 1;
  if (!tree.is_structured()) return count;
  for (const OrderedJson& child : tree) count += ValuesIn(child);
  return count;
}

// No slip can make two of its keys equal.
constexpr std::string_view kSample =
    R"( {"one": [0, -1.50e+2, 18446744073709551616, 1e-999, -0, [], {}, [[true]]],)"
    "\r\n\t"
    R"("k\u00e9y ]},:" : {"no": null, "never ever": false}, "the third": "é中😀\ud83d\ude00\"\\\/\n\u0000"} )";

TEST(JsonTextTest, AgreesWithTheTreeParserOnTextsWithSlips) {
  const std::vector<std::string> slips = {
      "",  "\"", "\\", ",",  ":",    "[",    "]",    "{",    "}",    "0",
      "9", "-",  "+",  ".",  "e",    "e999", " ",    "\n",   "u",    "d",
      "c", "n",  "1",  "\1", "\x7F", "\x80", "\xC0", "\xED", "\xF4", "\xFF"};
  std::mt19937 random(1);
  int accepted = 0;
  for (int trial = 0; trial < 30'000; ++trial) {
    std::string text(kSample);
    for (int slip = 0; slip < trial % 3; ++slip) {
      const size_t place = random() % text.size();
      const size_t dropped = random() % 2;
      text.replace(place, dropped, slips[random() % slips.size()]);
    }
    if (trial % 3 == 0) text.resize(text.size() - trial / 3 % text.size());
    const absl::StatusOr<JsonText> checked = JsonText::Check(text);
    ASSERT_EQ(checked.ok(), OrderedJson::accept(text)) << text;
    if (!checked.ok()) continue;
    ++accepted;
    const OrderedJson tree = OrderedJson::parse(text);
    ASSERT_EQ(TreeOf(*checked), tree) << text;
    ASSERT_EQ(checked->Compact(), tree.dump()) << text;
    ASSERT_EQ(CountJsonValues(text), ValuesIn(tree)) << text;
  }
  EXPECT_GT(accepted, 1000);
}

TEST(JsonTextTest, TakesAByteOrderMarkAndTheEndOfACString) {
  EXPECT_EQ(JsonText::Check("\xEF\xBB\xBF[1]").value().text(), "[1]");
  EXPECT_EQ(JsonText::Check({"[1]\0", 4}).value().text(), "[1]");
}

TEST(JsonTextTest, AnErrorSaysWhereAndWhat) {
  EXPECT_TRUE(FailsWith(JsonText::Check("{\n  'a': 1}"), "line 2, column 3: expected a key in"));
  EXPECT_TRUE(
      FailsWith(JsonText::Check("[1"), "line 1, column 3: expected ',' or ']', found the end"));
  EXPECT_TRUE(FailsWith(JsonText::Check(std::string(100'000, '[')), "128 levels"));
}

}  // namespace
}  // namespace conclave
