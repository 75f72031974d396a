#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>

#include "text/bpe/normalizer.h"
#include "text/bpe/piece.h"
#include "text/bpe/vocabulary.h"

namespace conclave::text::bpe {

// A token that is cut out of the text whole, before words are formed.
struct AddedToken {
  int32_t id = 0;
  std::string text;  // as it is matched: normalised, if `normalized`
  bool special = false;
  bool normalized = false;
  bool single_word = false;
  bool strips_left = false;
  bool strips_right = false;
};

// The token has no id yet, and its text is its spelling. `is_special` overrides the setting's flag.
absl::StatusOr<AddedToken> ReadAddedToken(const Setting& setting, bool is_special = false);

struct TokenDeclaration {
  // On a token that has been added already.
  enum class Effect : uint8_t { kReplacesOptions, kMakesSpecial, kNone };

  AddedToken token;  // as from ReadAddedToken
  Effect effect = Effect::kReplacesOptions;
};

// By their spelling in the file.
using AddedTokens = std::map<std::string, AddedToken, std::less<>>;

// Those that `setting` lists, and then `declared`. Like `tokenizers`, this ignores the ids in the
// file: a token has the vocabulary's id or the next free one.
absl::StatusOr<AddedTokens> ReadAddedTokens(const Setting& setting,
                                            std::span<const TokenDeclaration> declared,
                                            const Vocabulary& vocabulary,
                                            const Normalizer& normalizer);

// Finds either the normalised or the other added tokens: leftmost first, and there the longest.
class AddedTokenFinder {
 public:
  AddedTokenFinder() = default;
  AddedTokenFinder(const AddedTokens& tokens, bool normalized);

  // Appends the tokens that it finds to `ids` and passes on the text between them, all in order.
  absl::Status Split(Piece piece, std::vector<int32_t>& ids, PieceSink take_text) const;
  // Null if none starts `text`, which must not be empty.
  const AddedToken* LongestPrefix(std::string_view text) const;

 private:
  // A trie whose root is node 0.
  std::bitset<256> first_bytes_;
  absl::flat_hash_map<std::pair<uint32_t, char>, uint32_t> children_;
  absl::flat_hash_map<uint32_t, AddedToken> token_by_node_;
};

}  // namespace conclave::text::bpe
