#include "text/chat/chat_template.h"

#include <string>
#include <thread>
#include <vector>

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "tests/status_expectations.h"

namespace conclave::text {
namespace {

// Small, so that reaching them is quick.
constexpr TemplateLimits kLimits{.steps = 1'000'000, .bytes = 8 << 20};

absl::StatusOr<std::string> Render(const std::string& source) {
  ASSIGN_OR_RETURN(const auto chat_template, ChatTemplate::Compile(source, kLimits));
  return chat_template->Render(OrderedJson::object());
}

std::string Repeated(const std::string& text, int count) {
  std::string repeated;
  for (int index = 0; index < count; ++index) repeated += text;
  return repeated;
}

// Sets s.x to `step` again and again, and then renders `result`.
absl::StatusOr<std::string> Grow(const std::string& start, const std::string& step, int count,
                                 const std::string& result = "1") {
  return Render("{% set s = namespace(x=" + start + ", y=" + start + ") %}{% for i in range(" +
                std::to_string(count) + ") %}{% set s.x, s.y = " + step + " %}{% endfor %}{{ " +
                result + " }}");
}

TEST(ChatTemplateTest, ErrorsGiveTheirLine) {
  EXPECT_TRUE(FailsWith(Render("a\n{# b\n#}\n{{ 1 + }}"), "line 4: expected an expression"));
  EXPECT_TRUE(FailsWith(Render("\n{% if 1 %}"), "line 2: expected endif, found the end"));
  EXPECT_TRUE(FailsWith(Render("\n{% include 'x' %}"), "line 2: the tag 'include' is not"));
  EXPECT_TRUE(FailsWith(Render("\n{{ 1 | urlize }}"), "line 2: the filter 'urlize' is not"));
  EXPECT_TRUE(FailsWith(Render("{% if 1 %}\n\n{{ a.b }}{% endif %}"), "line 3: 'a' is undefined"));
  EXPECT_TRUE(FailsWith(Render("{{ 'a' + none }}"), "expected a string to add, found none"));
}

TEST(ChatTemplateTest, ARaisedMessageStaysOneLine) {
  const auto result = Render(R"({{ raise_exception('Roles must\nalternate') }})");
  EXPECT_EQ(result.status(), InvalidArgument("chat template: Roles must\\x0aalternate"));
}

TEST(ChatTemplateTest, RefusesBadInput) {
  EXPECT_TRUE(FailsWith(Render("\xFF"), "not UTF-8"));
  EXPECT_TRUE(FailsWith(Render(R"({{ '\ud800' }})"), "not a character"));
  EXPECT_TRUE(FailsWith(Render(std::string(2 << 20, 'a')), "at most 1048576 bytes"));
  const auto chat_template = *ChatTemplate::Compile("");
  EXPECT_TRUE(FailsWith(chat_template->Render({{"a", "\xFF"}}), "not UTF-8"));
  EXPECT_TRUE(FailsWith(chat_template->Render(OrderedJson::array()), "expected a dict"));
}

TEST(ChatTemplateTest, BoundsNestingWhileParsing) {
  for (const char* opening : {"(", "[", "{1:", "-", "not ", "f(", "1 if 1 else "}) {
    EXPECT_TRUE(
        FailsWith(Render("{{ " + Repeated(opening, 20'000) + Repeated("}", 20'002)), "levels deep"))
        << opening;
  }
  for (const char* link : {"+1", ".a", "|abs", " or 1", " if 1"}) {
    EXPECT_TRUE(FailsWith(Render("{{ a" + Repeated(link, 20'000) + "}}"), "chains more")) << link;
  }
  EXPECT_TRUE(FailsWith(Render(Repeated("{% if 1 %}", 20'000)), "levels deep"));
}

TEST(ChatTemplateTest, BoundsNestingWhileRendering) {
  EXPECT_TRUE(FailsWith(Render("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}"), "levels deep"));
  EXPECT_TRUE(
      FailsWith(Render("{{ 'a' | map(" + Repeated("'map', ", 100) + ") }}"), "levels deep"));
  for (const char* step : {"[s.x], 0", "{1: s.x}, 0", "[s.x].count, 0"}) {
    EXPECT_TRUE(FailsWith(Grow("0", step, 1000), "levels deep")) << step;
  }
  EXPECT_TRUE(FailsWith(Grow("0", "[s], 0", 1), "cannot hold a namespace"));
}

TEST(ChatTemplateTest, BoundsSteps) {
  EXPECT_TRUE(FailsWith(
      Render(Repeated("{% for i in range(999) %}", 4) + Repeated("{% endfor %}", 4)), "steps"));
  EXPECT_TRUE(FailsWith(Render("{{ 1 ** (10 ** 18) }}"), "steps"));
  // These lists are small in memory, but have 2^60 leaves.
  for (const char* result : {"s.x == s.y", "s.x", "s.x | tojson"}) {
    EXPECT_FALSE(Grow("0", "[s.x, s.x], [s.y, s.y]", 60, result).ok()) << result;
  }
}

TEST(ChatTemplateTest, BoundsMemory) {
  EXPECT_TRUE(FailsWith(Grow("'a'", "s.x ~ s.x, 0", 60), "longer than 1048576 bytes"));
  EXPECT_TRUE(FailsWith(Grow("[1]", "s.x + s.x, 0", 60), "bytes of memory"));
  EXPECT_TRUE(FailsWith(Grow("[]", "s.x + ['a' * 1000 * 900], 0", 60), "bytes of memory"));
  EXPECT_TRUE(FailsWith(Render("{{ [1] * 10 ** 18 }}"), "bytes of memory"));
  EXPECT_TRUE(FailsWith(Render("{{ 2 ** 200 }}"), "too large"));
  // What has been freed no longer counts.
  EXPECT_TRUE(IsOk(Grow("''", "'a' * 1000 * 900, 0", 30)));
}

TEST(ChatTemplateTest, ValuesThatOutliveTheirBlockAreSafe) {
  const std::string start = "{% set s = namespace() %}{% for i in [1, 2] if i %}";
  EXPECT_EQ(Render(start + "{% set s.x = loop %}{% break %}{% endfor %}{{ s.x.length }}").value(),
            "1");
  EXPECT_TRUE(FailsWith(
      Render(start + "{% macro m() %}{% endmacro %}{% set s.x = m %}{% endfor %}{{ s.x() }}"),
      "after the block that defines it"));
}

TEST(ChatTemplateTest, ThreadsShareATemplateButNotABudget) {
  const auto chat_template = *ChatTemplate::Compile(
      "{% for i in range(10000) if i == n %}{{ 'n=' ~ i }}{% endfor %}", kLimits);
  std::vector<std::jthread> threads;
  for (int number = 0; number < 4; ++number) {
    threads.emplace_back([&, number] {
      for (int round = 0; round < 20; ++round) {
        EXPECT_EQ(chat_template->Render({{"n", number}}).value(), fmt::format("n={}", number));
      }
    });
  }
}

}  // namespace
}  // namespace conclave::text
