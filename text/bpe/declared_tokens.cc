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

namespace conclave::bpe {
namespace {

using Effect = TokenDeclaration::Effect;
using Declarations = std::vector<TokenDeclaration>;

constexpr auto kStandardRoles = std::to_array<const char*>(
    {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"});
// The classes that obey add_bos_token in transformers 4, for which DeepSeek V2 and V3 were
// published. Each also has a "Fast" twin.
constexpr auto kClassesWithStartFlag = std::to_array<std::string_view>(
    {"LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer"});

absl::StatusOr<Json> ReadIfPresent(const std::filesystem::path& file) {
  absl::StatusOr<Json> object = ReadJsonObject(file);
  return absl::IsNotFound(object.status()) ? Json::object() : std::move(object);
}

// Special tokens that have a role, such as "eos_token", and those that are only listed.
class SpecialTokens {
 public:
  // A role that is given again takes the later token.
  absl::Status Collect(const Setting& file) {
    for (const std::string& key : file.Keys()) {
      if (key.ends_with("_token")) RETURN_IF_ERROR(Assign(key, file[key]));
    }
    for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
      RETURN_IF_ERROR(CollectExtras(file[key]));
    }
    return absl::OkStatus();
  }

  std::optional<std::string> Spelling(const std::string& role) const {
    const auto found = by_role_.find(role);
    if (found == by_role_.end()) return std::nullopt;
    return found->second.text;
  }

  Declarations InOrder() const {
    Declarations tokens;
    std::map<std::string, AddedToken> others = by_role_;
    for (const char* role : kStandardRoles) {
      if (const auto token = others.extract(role)) {
        tokens.push_back({token.mapped(), Effect::kMakesSpecial});
      }
    }
    for (const auto& [role, token] : others) tokens.push_back({token, Effect::kMakesSpecial});
    for (const AddedToken& token : listed_) tokens.push_back({token, Effect::kNone});
    return tokens;
  }

 private:
  static absl::StatusOr<AddedToken> Read(const Setting& setting) {
    if (!setting.is_string()) return ReadAddedToken(setting, /*is_special=*/true);
    return AddedToken{.text = *setting.String(), .special = true};
  }

  // Null withdraws a token. Flags such as add_bos_token also end in "_token".
  absl::Status Assign(const std::string& role, const Setting& setting) {
    if (setting.is_null()) by_role_.erase(role);
    if (!setting.is_string() && setting["content"].is_null()) return absl::OkStatus();
    ASSIGN_OR_RETURN(by_role_[role], Read(setting));
    if (by_role_[role].text.empty()) by_role_.erase(role);
    return absl::OkStatus();
  }

  absl::Status CollectExtras(const Setting& extras) {
    for (const std::string& role : extras.Keys()) RETURN_IF_ERROR(Assign(role, extras[role]));
    if (extras.is_object()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::vector<Setting> items, extras.Items());
    for (const Setting& item : items) {
      ASSIGN_OR_RETURN(listed_.emplace_back(), Read(item));
    }
    return absl::OkStatus();
  }

  std::map<std::string, AddedToken> by_role_;
  std::vector<AddedToken> listed_;
};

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
  ASSIGN_OR_RETURN(const Json map, ReadIfPresent(folder / kMap));
  RETURN_IF_ERROR(WithContext(specials.Collect(Setting(map, "")), kMap));
  ASSIGN_OR_RETURN(const Json added, ReadIfPresent(folder / kAdded));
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

absl::Status ReadConfig(const Setting& config, Configured& configured) {
  // It would spell out a chat template's markers as text.
  const Setting splits = config["split_special_tokens"];
  if (splits.Flag(false).value_or(true)) return splits.Unsupported();
  ASSIGN_OR_RETURN(configured.adds_start_token, AsksForStartToken(config));
  if (const Setting table = config["added_tokens_decoder"]; table.is_object()) {
    ASSIGN_OR_RETURN(configured.added, ReadTokensById(table));
  }
  return configured.specials.Collect(config);
}

}  // namespace

absl::StatusOr<DeclaredTokens> ReadDeclaredTokens(const std::filesystem::path& folder) {
  constexpr const char* kConfig = "tokenizer_config.json";
  ASSIGN_OR_RETURN(const Json config, ReadIfPresent(folder / kConfig));
  Configured configured;
  RETURN_IF_ERROR(WithContext(ReadConfig(Setting(config, ""), configured), kConfig));
  if (!configured.added) {
    ASSIGN_OR_RETURN(configured.added, ReadOlderFiles(folder, configured.specials));
  }
  DeclaredTokens declared = {.tokens = *std::move(configured.added)};
  std::ranges::copy(configured.specials.InOrder(), std::back_inserter(declared.tokens));
  if (configured.adds_start_token) declared.start_token = configured.specials.Spelling("bos_token");
  return declared;
}

}  // namespace conclave::bpe
