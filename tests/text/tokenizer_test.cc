#include "text/tokenizer.h"

#include <map>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "tests/status_expectations.h"
#include "tests/temporary_folder.h"
#include "text/tokenizer_settings.h"

namespace conclave::text {
namespace {

using Ids = std::vector<int32_t>;

constexpr std::string_view kModel =
    R"({"type": "BPE", "vocab": {"a": 0, "aa": 1, "▁": 2, "▁a": 3, "<0xE4>": 4},
        "merges": ["a a", ["▁", "a"]]})";

class TokenizerTest : public testing::Test {
 protected:
  // `members` follow the model in tokenizer.json.
  absl::StatusOr<std::unique_ptr<Tokenizer>> Load(std::string_view members,
                                                  std::string_view model = kModel) const {
    return Tokenizer::Load(folder.Write(
        "tokenizer.json",
        fmt::format(R"({{"model": {}{}{}}})", model, members.empty() ? "" : ",", members)));
  }

  absl::StatusOr<std::unique_ptr<Tokenizer>> LoadSplit(std::string_view expression) const {
    return Load(fmt::format(R"("pre_tokenizer": {{"type": "Split", "pattern": {{"Regex": "{}"}}}})",
                            expression));
  }

 public:
  TemporaryFolder folder;
};

TEST_F(TokenizerTest, DescribesItsTokens) {
  const auto loaded = Load(R"("added_tokens": [{"content": "<s>", "special": true}],
      "decoder": {"type": "Sequence", "decoders": [
          {"type": "Metaspace", "replacement": "▁"}, {"type": "ByteFallback"}]})");
  ASSERT_TRUE(IsOk(loaded));
  const Tokenizer& tokenizer = **loaded;
  EXPECT_EQ(tokenizer.size(), 6);
  EXPECT_EQ(tokenizer.FindToken("▁a"), 3);
  EXPECT_EQ(tokenizer.FindToken("<s>"), 5);
  EXPECT_EQ(tokenizer.FindToken(" a"), std::nullopt);
  EXPECT_EQ(tokenizer.TokenBytes(3), " a");
  EXPECT_EQ(tokenizer.OpeningBytes(3), "a");
  EXPECT_EQ(tokenizer.TokenBytes(4), "\xE4");
  EXPECT_TRUE(tokenizer.IsSpecial(5));
  for (const int32_t absent : {-1, 6, INT32_MAX}) {
    EXPECT_EQ(tokenizer.TokenBytes(absent), "");
    EXPECT_EQ(tokenizer.OpeningBytes(absent), "");
    EXPECT_FALSE(tokenizer.IsSpecial(absent));
  }
}

TEST_F(TokenizerTest, AddsTheTokensOfTheConfigInNumericOrder) {
  folder.Write("tokenizer_config.json", R"({"added_tokens_decoder": {
      "10": {"content": "<y>"}, "5": {"content": "<s>", "special": true}, "9": {"content": "<x>"}}})");
  const auto tokenizer = Load(R"("added_tokens": [{"content": "<s>"}])");
  ASSERT_TRUE(IsOk(tokenizer));
  EXPECT_EQ(*(*tokenizer)->Encode("<s><x><y>", false), (Ids{5, 6, 7}));
  EXPECT_TRUE((*tokenizer)->IsSpecial(5));
}

TEST_F(TokenizerTest, RefusesTextThatIsNotUtf8) {
  const auto tokenizer = *Load("");
  for (const char* text : {"a\xFF", "a\xE4\xB8", "a\xED\xA0\x80", "a\xC0\x80"}) {
    EXPECT_TRUE(FailsWith(tokenizer->Encode(text, false), "not UTF-8 at byte 1"));
  }
}

TEST_F(TokenizerTest, EncodesMegabyteWords) {
  const auto tokenizer = *Load(R"("normalizer": {"type": "NFC"})");
  EXPECT_EQ(*tokenizer->Encode(std::string(1 << 20, 'a'), false), Ids(1 << 19, 1));
  std::string marks;
  while (marks.size() < (1 << 20)) marks += "\u0301\u0323";
  EXPECT_EQ(*tokenizer->Encode(marks + "a", false), Ids{0});
}

TEST_F(TokenizerTest, GivesUpOnRunawayBacktracking) {
  EXPECT_TRUE(FailsWith((*LoadSplit("(a+)+$"))->Encode(std::string(64, 'a') + "b", false),
                        "gave up on this text"));
}

TEST_F(TokenizerTest, NamesWhatItDoesNotSupport) {
  EXPECT_TRUE(FailsWith(Load("", R"({"type": "Unigram", "vocab": [["a", -1.5]]})"),
                        R"(tokenizer.json: model.type: "Unigram" is not supported)"));
  EXPECT_TRUE(FailsWith(Load("", R"({"merges": [], "dropout": 0.1})"), "model.dropout: 0.1"));
  EXPECT_TRUE(FailsWith(
      Load(R"("normalizer": {"type": "Sequence", "normalizers": [{"type": "Precompiled"}]})"),
      R"(normalizer.normalizers[0].type: "Precompiled")"));
  EXPECT_TRUE(FailsWith(Load(R"("pre_tokenizer": {"type": "UnicodeScripts"})"), "UnicodeScripts"));
  EXPECT_TRUE(FailsWith(Load(R"("post_processor": {"type": "BertProcessing"})"), "BertProcessing"));
  EXPECT_TRUE(FailsWith(
      Load(
          R"("decoder": {"type": "Sequence", "decoders": [{"type": "Fuse"}, {"type": "Replace"}]})"),
      "after Fuse"));
  EXPECT_TRUE(FailsWith(LoadSplit("(?m:.)"), "(?m:.) is not supported"));
  EXPECT_TRUE(FailsWith(LoadSplit("[[:alpha:]]"), "POSIX classes"));
}

TEST_F(TokenizerTest, SaysWhereAFileIsBroken) {
  EXPECT_TRUE(absl::IsNotFound(Tokenizer::Load(folder.path() / "absent.json").status()));
  EXPECT_TRUE(FailsWith(Load("", "{"), "tokenizer.json: invalid JSON"));
  EXPECT_TRUE(FailsWith(Load("", std::string(1000, '[')), "nested too deeply"));
  EXPECT_TRUE(FailsWith(Load("", R"({"vocab": {"a": 4000000000}})"), "expected an id from 0"));
  EXPECT_TRUE(FailsWith(Load("", R"({"vocab": {"a": {}}})"), "expected an id from 0"));
  EXPECT_TRUE(FailsWith(Load("", R"({"vocab": {}, "merges": []})"), "expected tokens"));
  EXPECT_TRUE(FailsWith(Load("", R"({"merges": ["a a", ["a"]]})"), "merges[1]: expected two"));
  EXPECT_TRUE(FailsWith(Load("", R"({"vocab": {"a": 0}, "merges": ["a a"]})"),
                        "'aa' is not in the vocabulary"));
  EXPECT_TRUE(FailsWith(Load(R"("added_tokens": [{"content": 7}])"),
                        "added_tokens[0].content: expected a string, found 7"));
  for (const char* expression : {"(", ")", "[a", "{1}+", "\\\\", "\\\\p{Nothing}"}) {
    EXPECT_TRUE(FailsWith(LoadSplit(expression), "pre_tokenizer.pattern"));
  }
}

using SpecialTokens = std::map<std::string, std::string>;

TEST(TokenizerSettingsTest, EveryFileMayBeAbsent) {
  const TemporaryFolder folder;
  const auto settings = ReadTokenizerSettings(folder.path());
  ASSERT_TRUE(IsOk(settings));
  EXPECT_EQ(settings->special_tokens, SpecialTokens());
  EXPECT_TRUE(settings->chat_templates.empty());
}

TEST(TokenizerSettingsTest, TheMapOverridesOnlyAnOldConfig) {
  const TemporaryFolder folder;
  folder.Write("special_tokens_map.json", R"({"eos_token": {"content": "<map>"}})");
  const std::string members = R"("bos_token": {"content": "<s>"}, "eos_token": "</s>",
      "pad_token": null, "add_bos_token": true, "extra_special_tokens": {"image_token": "<i>"}})";
  folder.Write("tokenizer_config.json", "{" + members);
  EXPECT_EQ(ReadTokenizerSettings(folder.path())->special_tokens,
            (SpecialTokens{{"bos_token", "<s>"}, {"eos_token", "<map>"}, {"image_token", "<i>"}}));
  folder.Write("tokenizer_config.json", R"({"added_tokens_decoder": {}, )" + members);
  EXPECT_EQ(ReadTokenizerSettings(folder.path())->special_tokens["eos_token"], "</s>");
}

TEST(TokenizerSettingsTest, TemplatesHaveAnOrderOfPrecedence) {
  const TemporaryFolder folder;
  using Templates = std::map<std::string, std::string>;
  const auto read = [&] { return ReadTokenizerSettings(folder.path())->chat_templates; };
  folder.Write("chat_template.json", R"({"chat_template": "processor"})");
  EXPECT_EQ(read(), (Templates{{"default", "processor"}}));
  folder.Write("tokenizer_config.json", R"({"chat_template": {"default": "object"}})");
  EXPECT_EQ(read(), (Templates{{"default", "object"}}));
  folder.Write("tokenizer_config.json", R"({"chat_template": [
      {"name": "rag", "template": "other"}, {"name": "default", "template": "config"}]})");
  EXPECT_EQ(read(), (Templates{{"default", "config"}, {"rag", "other"}}));
  folder.Write("chat_template.jinja", "file");
  EXPECT_EQ(read(), (Templates{{"default", "file"}}));
}

TEST(TokenizerSettingsTest, NamesABrokenFile) {
  const TemporaryFolder folder;
  for (const char* config : {"{", R"({"chat_template": 7})"}) {
    folder.Write("tokenizer_config.json", config);
    EXPECT_TRUE(FailsWith(ReadTokenizerSettings(folder.path()), "tokenizer_config.json"));
  }
}

}  // namespace
}  // namespace conclave::text
