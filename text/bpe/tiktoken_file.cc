#include "text/bpe/tiktoken_file.h"

#include <algorithm>
#include <charconv>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/container/flat_hash_set.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/printable.h"
#include "base/status.h"
#include "text/bpe/byte_alphabet.h"

namespace conclave::text::bpe {
namespace {

constexpr std::string_view kKimiClass = "TikTokenTokenizer";
constexpr int32_t kReservedTokens = 256;
// Finding a token's merges takes time that grows with the square of its length.
constexpr size_t kMaxTiktokenBytes = 4096;

std::string KimiWordPattern() {
  return fmt::format(
      R"([\p{{Han}}]+|{lead}{upper}*{lower}+{suffix}|{lead}{upper}+{lower}*{suffix}|{others})",
      fmt::arg("lead", R"([^\r\n\p{L}\p{N}]?)"),
      fmt::arg("upper", R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])"),
      fmt::arg("lower", R"([\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]])"),
      fmt::arg("suffix", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"),
      fmt::arg("others", R"(\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)"));
}

std::optional<int32_t> ParseTokenId(std::string_view digits) {
  int32_t id = -1;
  const bool is_whole = std::from_chars(digits.begin(), digits.end(), id).ptr == digits.end();
  return is_whole && id >= 0 && id <= kMaxTokenId ? std::optional(id) : std::nullopt;
}

using SpellingSet = absl::flat_hash_set<std::string>;

// Each line is a token's bytes in Base64, and its rank, which is its id too.
absl::Status ReadRanks(const std::string& text, SpellingSet& spellings, TokenizerFile& file) {
  int line_number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++line_number;
    const std::vector<std::string> words =
        absl::StrSplit(line, absl::ByAnyChar(" \r"), absl::SkipEmpty());
    if (words.empty()) continue;
    std::string bytes;
    const auto rank = static_cast<int32_t>(file.ids.size());
    if (words.size() != 2 || !absl::Base64Unescape(words[0], &bytes) || bytes.empty() ||
        bytes.size() > kMaxTiktokenBytes || ParseTokenId(words[1]) != rank ||
        !spellings.insert(SpellBytes(bytes)).second) {
      return InvalidArgument(
          "line {}: expected a new token of up to {} bytes in Base64 and the rank {}, found \"{}\"",
          line_number, kMaxTiktokenBytes, rank, Printable({line.data(), line.size()}, 60));
    }
    file.spellings.Append(SpellBytes(bytes));
    file.ids.push_back(rank);
  }
  for (int byte = 0; byte < 256; ++byte) {
    if (spellings.contains(SpellBytes(std::string(1, static_cast<char>(byte))))) continue;
    return InvalidArgument("expected a token for each byte, found none for {:#04x}", byte);
  }
  return absl::OkStatus();
}

// The tokens that follow the ranks. The config names some, and the others hold their places.
absl::StatusOr<Json> ListAddedTokens(const Setting& named, SpellingSet spellings) {
  const auto first = static_cast<int32_t>(spellings.size());
  Json tokens = Json::array();
  for (int32_t id = first; id < first + kReservedTokens; ++id) {
    tokens.push_back({{"content", fmt::format("<|reserved_token_{}|>", id)}, {"special", true}});
  }
  for (const std::string& key : named.Keys()) {
    const int32_t place = ParseTokenId(key).value_or(-1) - first;
    if (place < 0 || place >= kReservedTokens) {
      return InvalidArgument("{}: expected an id from {} to {}, which follow those of {}",
                             named[key].path(), first, first + kReservedTokens - 1, kTiktokenFile);
    }
    ASSIGN_OR_RETURN(tokens[place]["content"], named[key]["content"].String());
    ASSIGN_OR_RETURN(tokens[place]["special"], named[key]["special"].Flag(false));
  }
  // A spelling that is taken would get no id of its own, and so move all later ones.
  for (const Json& token : tokens) {
    const auto& spelling = token["content"].get_ref<const std::string&>();
    if (!spelling.empty() && spellings.insert(spelling).second) continue;
    return InvalidArgument("{}: expected a new token, found \"{}\"", named.path(),
                           Printable(spelling, 60));
  }
  return tokens;
}

}  // namespace

absl::StatusOr<TokenizerFile> ReadTiktokenFolder(const std::filesystem::path& folder) {
  constexpr const char* kConfig = "tokenizer_config.json";
  ASSIGN_OR_RETURN(const std::string ranks, ReadTextFile(folder / kTiktokenFile));
  ASSIGN_OR_RETURN(const Json contents, ReadOptionalJsonObject(folder / kConfig));
  const Setting config(contents, "");
  if (const std::string name = config["tokenizer_class"].String("").value_or("");
      name != kKimiClass) {
    return Unimplemented(
        "{}: tokenizer_class: expected \"{}\", as Kimi's has beside its {}, found \"{}\". Add a "
        "tokenizer.json",
        kConfig, kKimiClass, kTiktokenFile, Printable(name, 60));
  }
  TokenizerFile file = {.ids_are_ranks = true};
  SpellingSet spellings;
  RETURN_IF_ERROR(WithContext(ReadRanks(ranks, spellings, file), kTiktokenFile));
  absl::StatusOr<Json> added =
      ListAddedTokens(config["added_tokens_decoder"], std::move(spellings));
  RETURN_IF_ERROR(WithContext(added.status(), kConfig));

  const Json words = {
      {"type", "Split"}, {"pattern", {{"Regex", KimiWordPattern()}}}, {"behavior", "Isolated"}};
  const Json bytes = {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", false}};
  file.rest = std::make_shared<const Json>(
      Json{{"model", {{"merges", Json::array()}, {"ignore_merges", true}}},
           {"pre_tokenizer", {{"type", "Sequence"}, {"pretokenizers", {words, bytes}}}},
           {"decoder", bytes},
           {"added_tokens", *std::move(added)}});
  return file;
}

}  // namespace conclave::text::bpe
