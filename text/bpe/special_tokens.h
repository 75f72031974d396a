// Special tokens that have a role, such as "eos_token", and those that are only listed. Which of
// several declarations count, and in what order, follows transformers 5: it decides new tokens'
// ids.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "text/bpe/added_tokens.h"
#include "text/bpe/tokenizer_file.h"

namespace conclave::text::bpe {

class SpecialTokens {
 public:
  // tokenizer_config.json, and then special_tokens_map.json. `file` is the contents of `path`,
  // which may be absent. A role that is given again takes the later token.
  absl::Status CollectConfig(const Setting& file, const std::filesystem::path& path);
  absl::Status CollectMap(const Setting& file, const std::filesystem::path& path);

  // Of one of the roles that every tokenizer has.
  std::optional<std::string> Spelling(const std::string& role) const;
  std::vector<TokenDeclaration> InOrder() const;

 private:
  // Each keeps the place where it was first given.
  struct Roles {
    absl::Status Assign(const std::string& role, const Setting& setting);
    absl::Status AssignAll(const std::vector<std::string>& roles, const Setting& table);

    std::vector<std::string> order;
    std::map<std::string, AddedToken> tokens;
  };

  absl::Status CollectList(const Setting& list);

  Roles common_;
  Roles model_specific_;  // these come after the common ones, and override them
  std::vector<AddedToken> listed_;
  bool has_list_ = false;
};

}  // namespace conclave::text::bpe
