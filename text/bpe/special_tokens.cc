#include "text/bpe/special_tokens.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "base/json_scan.h"
#include "base/status.h"

namespace conclave::text::bpe {
namespace {

using Effect = TokenDeclaration::Effect;

constexpr auto kStandardRoles = std::to_array<std::string_view>(
    {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"});
constexpr const char* kExtra = "extra_special_tokens";
constexpr const char* kAdditional = "additional_special_tokens";
constexpr const char* kModelSpecific = "model_specific_special_tokens";

// In the file's order, which a parsed object does not keep.
struct RoleNames {
  std::vector<std::string> top;
  std::vector<std::string> extra;
  std::vector<std::string> model_specific;
};

absl::StatusOr<RoleNames> ReadRoleNames(const std::filesystem::path& path) {
  RoleNames names;
  std::string section;
  const absl::Status scanned = ScanJsonObject(path, [&](const JsonEvent& event) {
    if (event.depth == 1) {
      section = event.key;
      if (event.key.ends_with("_token")) names.top.emplace_back(event.key);
    } else if (event.depth == 2 && !event.key.empty()) {
      if (section == kExtra) names.extra.emplace_back(event.key);
      if (section == kModelSpecific) names.model_specific.emplace_back(event.key);
    }
    return absl::OkStatus();
  });
  if (!absl::IsNotFound(scanned)) RETURN_IF_ERROR(scanned);
  return names;
}

absl::StatusOr<AddedToken> ReadToken(const Setting& setting) {
  if (!setting.is_string()) return ReadAddedToken(setting, /*is_special=*/true);
  return AddedToken{.text = *setting.String(), .special = true};
}

}  // namespace

// Null withdraws a token. Flags such as add_bos_token also end in "_token".
absl::Status SpecialTokens::Roles::Assign(const std::string& role, const Setting& setting) {
  if (setting.is_null()) tokens.erase(role);
  if (!setting.is_string() && setting["content"].is_null()) return absl::OkStatus();
  order.push_back(role);
  ASSIGN_OR_RETURN(tokens[role], ReadToken(setting));
  if (tokens[role].text.empty()) tokens.erase(role);
  return absl::OkStatus();
}

absl::Status SpecialTokens::Roles::AssignAll(const std::vector<std::string>& roles,
                                             const Setting& table) {
  for (const std::string& role : roles) RETURN_IF_ERROR(Assign(role, table[role]));
  return absl::OkStatus();
}

absl::Status SpecialTokens::CollectConfig(const Setting& file, const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const RoleNames names, ReadRoleNames(path));
  for (const std::string& role : names.top) {
    const bool is_standard = std::ranges::find(kStandardRoles, role) != kStandardRoles.end();
    Roles& roles = !is_standard && file[role].is_string() ? model_specific_ : common_;
    RETURN_IF_ERROR(roles.Assign(role, file[role]));
  }
  RETURN_IF_ERROR(model_specific_.AssignAll(names.extra, file[kExtra]));
  if (model_specific_.tokens.empty()) {
    RETURN_IF_ERROR(model_specific_.AssignAll(names.model_specific, file[kModelSpecific]));
  }
  RETURN_IF_ERROR(CollectList(file[kExtra]));
  // A table of extras does not hide this list, since transformers 4 saves and reads both.
  return has_list_ ? absl::OkStatus() : CollectList(file[kAdditional]);
}

absl::Status SpecialTokens::CollectMap(const Setting& file, const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const RoleNames names, ReadRoleNames(path));
  RETURN_IF_ERROR(common_.AssignAll(names.top, file));
  RETURN_IF_ERROR(model_specific_.AssignAll(names.extra, file[kExtra]));
  RETURN_IF_ERROR(CollectList(file[kExtra]));
  return has_list_ ? absl::OkStatus() : CollectList(file[kAdditional]);
}

absl::Status SpecialTokens::CollectList(const Setting& list) {
  if (list.is_null() || list.is_object()) return absl::OkStatus();
  has_list_ = true;
  ASSIGN_OR_RETURN(const std::vector<Setting> items, list.Items());
  for (const Setting& item : items) {
    ASSIGN_OR_RETURN(listed_.emplace_back(), ReadToken(item));
  }
  return absl::OkStatus();
}

std::optional<std::string> SpecialTokens::Spelling(const std::string& role) const {
  for (const Roles* roles : {&model_specific_, &common_}) {
    const auto found = roles->tokens.find(role);
    if (found != roles->tokens.end()) return found->second.text;
  }
  return std::nullopt;
}

std::vector<TokenDeclaration> SpecialTokens::InOrder() const {
  std::vector<std::string> order(kStandardRoles.begin(), kStandardRoles.end());
  for (const Roles* roles : {&common_, &model_specific_}) {
    order.insert(order.end(), roles->order.begin(), roles->order.end());
  }
  std::map<std::string, AddedToken> by_role = model_specific_.tokens;
  by_role.insert(common_.tokens.begin(), common_.tokens.end());

  std::vector<TokenDeclaration> tokens;
  for (const std::string& role : order) {
    if (const auto token = by_role.extract(role)) {
      tokens.push_back({token.mapped(), Effect::kMakesSpecial});
    }
  }
  for (const AddedToken& token : listed_) tokens.push_back({token, Effect::kNone});
  return tokens;
}

}  // namespace conclave::text::bpe
