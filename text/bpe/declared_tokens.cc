#include "text/bpe/declared_tokens.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <iterator>
#include <map>
#include <set>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/status.h"
#include "text/bpe/special_tokens.h"

namespace conclave::text::bpe {
namespace {

using Effect = TokenDeclaration::Effect;
using Declarations = std::vector<TokenDeclaration>;

// The classes that obey add_bos_token in transformers 4, for which DeepSeek V2 and V3 were
// published. Each also has a "Fast" twin.
constexpr auto kClassesWithStartFlag = std::to_array<std::string_view>(
    {"LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer"});

Declarations InOrderOfId(const std::multimap<int32_t, AddedToken>& tokens, Effect effect) {
  Declarations ordered;
  for (const auto& [id, token] : tokens) ordered.push_back({token, effect});
  return ordered;
}

absl::StatusOr<Declarations> ReadTokensById(const Setting& table) {
  std::multimap<int32_t, AddedToken> tokens;
  for (const std::string& key : table.Keys()) {
    int32_t id = 0;
    if (std::from_chars(key.data(), key.data() + key.size(), id).ec != std::errc()) {
      return InvalidArgument("{}: expected an id as the key", table[key].path());
    }
    ASSIGN_OR_RETURN(AddedToken token, ReadAddedToken(table[key]));
    tokens.emplace(id, std::move(token));
  }
  return InOrderOfId(tokens, Effect::kReplacesOptions);
}

absl::StatusOr<Declarations> ReadIdsBySpelling(const Setting& table, const Declarations& specials) {
  std::set<std::string> special_spellings;
  for (const TokenDeclaration& each : specials) special_spellings.insert(each.token.text);
  std::multimap<int32_t, AddedToken> tokens;
  for (const std::string& spelling : table.Keys()) {
    ASSIGN_OR_RETURN(const int32_t id, table[spelling].Integer());
    const bool special = special_spellings.contains(spelling);
    tokens.emplace(id, AddedToken{.text = spelling, .special = special, .normalized = !special});
  }
  return InOrderOfId(tokens, Effect::kNone);
}

// The two files that added_tokens_decoder supersedes.
absl::StatusOr<Declarations> ReadOlderFiles(const std::filesystem::path& folder,
                                            SpecialTokens& specials) {
  constexpr const char* kMap = "special_tokens_map.json";
  constexpr const char* kAdded = "added_tokens.json";
  ASSIGN_OR_RETURN(const Json map, ReadOptionalJsonObject(folder / kMap));
  RETURN_IF_ERROR(WithContext(specials.CollectMap(Setting(map, ""), folder / kMap), kMap));
  ASSIGN_OR_RETURN(const Json added, ReadOptionalJsonObject(folder / kAdded));
  absl::StatusOr<Declarations> tokens = ReadIdsBySpelling(Setting(added, ""), specials.InOrder());
  RETURN_IF_ERROR(WithContext(tokens.status(), kAdded));
  return tokens;
}

// Without a class, transformers goes by the model's type, and DeepSeek's has Llama's tokenizer.
absl::StatusOr<bool> AsksForStartToken(const Setting& config) {
  ASSIGN_OR_RETURN(const bool asks, config["add_bos_token"].Flag(false));
  ASSIGN_OR_RETURN(const std::string name, config["tokenizer_class"].String(""));
  const auto is_named = [&](std::string_view each) { return name.starts_with(each); };
  return asks && (name.empty() || std::ranges::any_of(kClassesWithStartFlag, is_named));
}

struct Configured {
  SpecialTokens specials;
  std::optional<Declarations> added;
  bool adds_start_token = false;
};

absl::Status ReadConfig(const Setting& config, const std::filesystem::path& path,
                        Configured& configured) {
  // It would spell out a chat template's markers as text.
  const Setting splits = config["split_special_tokens"];
  if (splits.Flag(false).value_or(true)) return splits.Unsupported();
  ASSIGN_OR_RETURN(configured.adds_start_token, AsksForStartToken(config));
  if (const Setting table = config["added_tokens_decoder"]; table.is_object()) {
    ASSIGN_OR_RETURN(configured.added, ReadTokensById(table));
  }
  return configured.specials.CollectConfig(config, path);
}

}  // namespace

absl::StatusOr<DeclaredTokens> ReadDeclaredTokens(const std::filesystem::path& folder) {
  constexpr const char* kConfig = "tokenizer_config.json";
  ASSIGN_OR_RETURN(const Json config, ReadOptionalJsonObject(folder / kConfig));
  Configured configured;
  RETURN_IF_ERROR(
      WithContext(ReadConfig(Setting(config, ""), folder / kConfig, configured), kConfig));
  if (!configured.added) {
    ASSIGN_OR_RETURN(configured.added, ReadOlderFiles(folder, configured.specials));
  }
  DeclaredTokens declared = {.tokens = *std::move(configured.added)};
  std::ranges::copy(configured.specials.InOrder(), std::back_inserter(declared.tokens));
  if (configured.adds_start_token) declared.start_token = configured.specials.Spelling("bos_token");
  return declared;
}

}  // namespace conclave::text::bpe
