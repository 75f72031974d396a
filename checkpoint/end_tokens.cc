#include "checkpoint/end_tokens.h"

#include <algorithm>
#include <limits>

#include "base/status.h"
#include "checkpoint/files/config_file.h"

namespace conclave::checkpoint {
namespace {

constexpr model::Range kAnyInteger = {std::numeric_limits<int>::min(),
                                      std::numeric_limits<int>::max()};

void AddEndTokens(const model::Config& config, int vocabulary_size, std::vector<int32_t>& tokens,
                  Findings& findings) {
  for (const int token : config.Integers("eos_token_id", kAnyInteger)) {
    if (token >= 0 && token < vocabulary_size) {
      tokens.push_back(token);
    } else {
      findings.AddNotice("end token",
                         fmt::format("set aside eos_token_id {}: the model has {} tokens", token,
                                     vocabulary_size));
    }
  }
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
}

}  // namespace

std::vector<int32_t> ReadEndTokens(const std::filesystem::path& folder, const model::Config& config,
                                   int vocabulary_size, Findings& findings) {
  std::vector<int32_t> tokens;
  AddEndTokens(config, vocabulary_size, tokens, findings);
  AddEndTokens(config.Section("text_config"), vocabulary_size, tokens, findings);
  const absl::StatusOr<model::Config> file =
      ReadConfig(folder / "generation_config.json", findings);
  if (file.ok()) {
    AddEndTokens(*file, vocabulary_size, tokens, findings);
  } else if (!absl::IsNotFound(file.status())) {
    findings.AddFault("generation config", fmt::format("{}. Correct the file, or download it again",
                                                       Message(file.status())));
  }
  return tokens;
}

}  // namespace conclave::checkpoint
