#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>

#include "text/bpe/tokenizer_file.h"
#include "text/bpe/vocabulary.h"

namespace conclave::text::bpe {

// Turns a word into tokens by merging its characters, best-ranked pair first.
class Model {
 public:
  // Memory that one caller reuses from word to word.
  struct Workspace {
    struct Symbol {
      int32_t token;  // negative once merged into its left neighbour
      int32_t previous;
      int32_t next;
    };
    struct Candidate {
      int32_t rank;
      int32_t position;
      int32_t token;
    };
    std::vector<Symbol> symbols;
    std::vector<Candidate> heap;
  };

  // Moves the vocabulary out of `file`.
  static absl::StatusOr<Model> Read(TokenizerFile& file);

  // Appends to `tokens`, in O(n log n) time. `word` is UTF-8.
  void Encode(std::string_view word, Workspace& workspace, std::vector<int32_t>& tokens) const;

  const Vocabulary& vocabulary() const { return vocabulary_; }

 private:
  struct Merge {
    int32_t rank;
    int32_t token;
  };

  absl::Status ReadOptions(const Setting& setting);
  absl::Status ReadMerges(const StringTable& halves);
  void MergeByIds();
  void AppendCharacters(std::string_view word, std::vector<int32_t>& tokens) const;
  bool AppendBytes(std::string_view character, std::vector<int32_t>& tokens) const;
  const Merge* FindMerge(const Workspace& workspace, int32_t position) const;
  void MergeSymbols(Workspace& workspace) const;

  Vocabulary vocabulary_;
  absl::flat_hash_map<std::pair<int32_t, int32_t>, Merge> merges_;
  // Covers the byte alphabet, which saves hashing each character.
  std::array<std::optional<int32_t>, 0x200> low_characters_;
  std::array<std::optional<int32_t>, 256> fallback_bytes_;
  std::optional<int32_t> unknown_;
  bool fuse_unknown_ = false;
  bool ignore_merges_ = false;
};

}  // namespace conclave::text::bpe
