#include "text/bpe/added_tokens.h"

#include <algorithm>

#include "base/status.h"
#include "base/unicode.h"
#include "text/bpe/pattern.h"

namespace conclave::text::bpe {
namespace {

// Whether a word character lies just before `start` or at `end`.
bool TouchesWord(std::string_view text, size_t start, size_t end) {
  static const Pattern word_character = *Pattern::Regex(R"([\w\u200C\u200D])");
  std::string neighbours;
  if (start > 0) AppendCharacter(PreviousCharacter(text, start), neighbours);
  if (end < text.size()) AppendCharacter(NextCharacter(text, end), neighbours);
  return word_character.Replace(neighbours, "").value_or("") != neighbours;
}

void Redeclare(const TokenDeclaration& declaration, AddedToken& token) {
  if (declaration.effect == TokenDeclaration::Effect::kMakesSpecial) token.special = true;
  if (declaration.effect != TokenDeclaration::Effect::kReplacesOptions) return;
  const AddedToken earlier = std::exchange(token, declaration.token);
  token.id = earlier.id;
  token.special |= earlier.special;
}

}  // namespace

absl::StatusOr<AddedToken> ReadAddedToken(const Setting& setting, bool is_special) {
  AddedToken token;
  ASSIGN_OR_RETURN(token.text, setting["content"].String());
  ASSIGN_OR_RETURN(token.special, setting["special"].Flag(false));
  token.special |= is_special;
  ASSIGN_OR_RETURN(token.normalized, setting["normalized"].Flag(!token.special));
  ASSIGN_OR_RETURN(token.single_word, setting["single_word"].Flag(false));
  ASSIGN_OR_RETURN(token.strips_left, setting["lstrip"].Flag(false));
  ASSIGN_OR_RETURN(token.strips_right, setting["rstrip"].Flag(false));
  return token;
}

absl::StatusOr<AddedTokens> ReadAddedTokens(const Setting& setting,
                                            std::span<const TokenDeclaration> declared,
                                            const Vocabulary& vocabulary,
                                            const Normalizer& normalizer) {
  AddedTokens tokens;
  int32_t next_id = vocabulary.count();
  const auto add = [&](const TokenDeclaration& declaration) {
    const std::string& spelling = declaration.token.text;
    if (spelling.empty()) return;
    const auto [entry, is_new] = tokens.try_emplace(spelling, declaration.token);
    if (!is_new) return Redeclare(declaration, entry->second);
    const std::optional<int32_t> known = vocabulary.Find(spelling);
    entry->second.id = known ? *known : next_id++;
  };
  ASSIGN_OR_RETURN(const std::vector<Setting> items, setting.Items());
  for (const Setting& item : items) {
    ASSIGN_OR_RETURN(AddedToken token, ReadAddedToken(item));
    add({std::move(token)});
  }
  std::ranges::for_each(declared, add);
  for (auto& [spelling, token] : tokens) {
    if (!token.normalized) continue;
    ASSIGN_OR_RETURN(token.text, normalizer.Normalize(spelling));
  }
  return tokens;
}

AddedTokenFinder::AddedTokenFinder(const AddedTokens& tokens, bool normalized) {
  for (const auto& [spelling, token] : tokens) {
    if (token.normalized != normalized || token.text.empty()) continue;
    first_bytes_.set(static_cast<uint8_t>(token.text[0]));
    uint32_t node = 0;
    for (const char byte : token.text) {
      node = children_.try_emplace({node, byte}, children_.size() + 1).first->second;
    }
    token_by_node_[node] = token;
  }
}

const AddedToken* AddedTokenFinder::LongestPrefix(std::string_view text) const {
  if (!first_bytes_[static_cast<uint8_t>(text[0])]) return nullptr;
  const AddedToken* longest = nullptr;
  uint32_t node = 0;
  for (const char byte : text) {
    const auto child = children_.find({node, byte});
    if (child == children_.end()) break;
    node = child->second;
    if (const auto token = token_by_node_.find(node); token != token_by_node_.end()) {
      longest = &token->second;
    }
  }
  return longest;
}

absl::Status AddedTokenFinder::Split(Piece piece, std::vector<int32_t>& ids,
                                     PieceSink take_text) const {
  const std::string_view text = piece.text;
  size_t taken = 0;
  size_t stripped_to = 0;  // remembered, so that a run of white space is walked only once
  for (size_t end = 0; end < text.size();) {
    const size_t start = end;
    const AddedToken* token = LongestPrefix(text.substr(start));
    end += token == nullptr ? 1 : token->text.size();
    if (token == nullptr || (token->single_word && TouchesWord(text, start, end))) continue;
    std::string_view before = text.substr(taken, std::max(start, taken) - taken);
    if (token->strips_left) before = TrimEnd(before, IsWhiteSpace);
    if (!before.empty()) RETURN_IF_ERROR(take_text(piece.Narrowed(before)));
    ids.push_back(token->id);
    if (token->strips_right && end > stripped_to) {
      stripped_to = text.size() - TrimStart(text.substr(end), IsWhiteSpace).size();
    }
    taken = token->strips_right ? stripped_to : end;
  }
  return taken < text.size() ? take_text(piece.Narrowed(text.substr(taken))) : absl::OkStatus();
}

}  // namespace conclave::text::bpe
