#include "text/bpe/model.h"

#include <algorithm>
#include <string>
#include <tuple>

#include "base/printable.h"
#include "base/status.h"
#include "base/unicode.h"

namespace conclave::text::bpe {
namespace {

constexpr int32_t kNone = -1;

// The heap's order: the lowest rank is merged first, and of equals the leftmost.
constexpr auto kMergesLater = [](const auto& left, const auto& right) {
  return std::tie(left.rank, left.position) > std::tie(right.rank, right.position);
};

absl::Status RefuseUnsupported(const Setting& setting) {
  ASSIGN_OR_RETURN(const std::string type, setting["type"].String("BPE"));
  if (type != "BPE") return setting["type"].Unsupported();
  if (setting["merges"].is_null()) return InvalidArgument("model: expected BPE with merges");
  if (!setting["dropout"].is_null()) return setting["dropout"].Unsupported();
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    ASSIGN_OR_RETURN(const std::string text, setting[affix].String(""));
    if (!text.empty()) return setting[affix].Unsupported();
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Model> Model::Read(TokenizerFile& file) {
  RETURN_IF_ERROR(RefuseUnsupported(file["model"]));
  if (file.ids.empty()) return InvalidArgument("model.vocab: expected tokens, found none");
  Model model;
  model.vocabulary_ = Vocabulary(std::move(file.spellings), std::move(file.ids));
  RETURN_IF_ERROR(model.ReadOptions(file["model"]));
  RETURN_IF_ERROR(model.ReadMerges(file.merge_halves));
  if (file.ids_are_ranks) model.MergeByIds();
  for (char32_t character = 0; character < model.low_characters_.size(); ++character) {
    std::string spelling;
    AppendCharacter(character, spelling);
    model.low_characters_[character] = model.vocabulary_.Find(spelling);
  }
  return model;
}

absl::Status Model::ReadOptions(const Setting& setting) {
  ASSIGN_OR_RETURN(fuse_unknown_, setting["fuse_unk"].Flag(false));
  ASSIGN_OR_RETURN(ignore_merges_, setting["ignore_merges"].Flag(false));
  ASSIGN_OR_RETURN(const bool byte_fallback, setting["byte_fallback"].Flag(false));
  for (size_t byte = 0; byte_fallback && byte < fallback_bytes_.size(); ++byte) {
    fallback_bytes_[byte] = vocabulary_.Find(fmt::format("<0x{:02X}>", byte));
  }
  // Byte-level files may name one that they neither have nor need.
  ASSIGN_OR_RETURN(const std::string unknown, setting["unk_token"].String(""));
  if (!unknown.empty()) unknown_ = vocabulary_.Find(unknown);
  return absl::OkStatus();
}

absl::Status Model::ReadMerges(const StringTable& halves) {
  merges_.reserve(halves.size() / 2);
  std::string joined;
  for (size_t rank = 0; rank < halves.size() / 2; ++rank) {
    const std::array<std::string_view, 3> spellings = {
        halves[2 * rank], halves[(2 * rank) + 1],
        joined.assign(halves[2 * rank]).append(halves[(2 * rank) + 1])};
    std::array<int32_t, 3> tokens{};
    for (size_t part = 0; part < tokens.size(); ++part) {
      tokens[part] = vocabulary_.Find(spellings[part]).value_or(kNone);
      if (tokens[part] != kNone) continue;
      return InvalidArgument("model.merges[{}]: '{}' is not in the vocabulary", rank,
                             Printable(spellings[part]));
    }
    merges_[{tokens[0], tokens[1]}] = {static_cast<int32_t>(rank), tokens[2]};
  }
  return absl::OkStatus();
}

void Model::MergeByIds() {
  for (int32_t token = 0; token < vocabulary_.id_limit(); ++token) {
    const std::string_view spelling = vocabulary_.Spelling(token);
    for (size_t cut = 1; cut < spelling.size(); ++cut) {
      if (!StartsCharacter(spelling[cut])) continue;
      const std::optional<int32_t> left = vocabulary_.Find(spelling.substr(0, cut));
      const std::optional<int32_t> right =
          left ? vocabulary_.Find(spelling.substr(cut)) : std::nullopt;
      if (left && right) merges_[{*left, *right}] = {.rank = token, .token = token};
    }
  }
}

void Model::Encode(std::string_view word, Workspace& workspace,
                   std::vector<int32_t>& tokens) const {
  if (ignore_merges_) {
    if (const std::optional<int32_t> whole = vocabulary_.Find(word))
      return tokens.push_back(*whole);
  }
  const size_t start = tokens.size();
  AppendCharacters(word, tokens);
  const auto count = static_cast<int32_t>(tokens.size() - start);
  if (count < 2) return;
  workspace.symbols.resize(count);
  for (int32_t at = 0; at < count; ++at) {
    workspace.symbols[at] = {tokens[start + at], at - 1, at + 1 < count ? at + 1 : kNone};
  }
  MergeSymbols(workspace);
  tokens.resize(start);
  for (int32_t at = 0; at != kNone; at = workspace.symbols[at].next) {
    tokens.push_back(workspace.symbols[at].token);
  }
}

void Model::AppendCharacters(std::string_view word, std::vector<int32_t>& tokens) const {
  // As in `tokenizers`, an unknown token waits for the next known character, even past fallback
  // bytes. Without an unknown token, the character is dropped.
  bool unknown_waits = false;
  for (size_t end = 0; end < word.size();) {
    const size_t start = end;
    const char32_t character = NextCharacter(word, end);
    const std::string_view spelling = word.substr(start, end - start);
    const std::optional<int32_t> token = character < low_characters_.size()
                                             ? low_characters_[character]
                                             : vocabulary_.Find(spelling);
    if (token) {
      if (std::exchange(unknown_waits, false)) tokens.push_back(*unknown_);
      tokens.push_back(*token);
    } else if (!AppendBytes(spelling, tokens) && unknown_) {
      if (std::exchange(unknown_waits, true) && !fuse_unknown_) tokens.push_back(*unknown_);
    }
  }
  if (unknown_waits) tokens.push_back(*unknown_);
}

bool Model::AppendBytes(std::string_view character, std::vector<int32_t>& tokens) const {
  const auto token_of = [&](char byte) { return fallback_bytes_[static_cast<uint8_t>(byte)]; };
  if (!std::ranges::all_of(character, [&](char byte) { return token_of(byte).has_value(); })) {
    return false;
  }
  for (const char byte : character) tokens.push_back(*token_of(byte));
  return true;
}

const Model::Merge* Model::FindMerge(const Workspace& workspace, int32_t position) const {
  if (position == kNone) return nullptr;
  const Workspace::Symbol& left = workspace.symbols[position];
  if (left.token == kNone || left.next == kNone) return nullptr;
  const auto merge = merges_.find({left.token, workspace.symbols[left.next].token});
  return merge == merges_.end() ? nullptr : &merge->second;
}

void Model::MergeSymbols(Workspace& workspace) const {
  auto& symbols = workspace.symbols;
  auto& heap = workspace.heap;
  const auto consider = [&](int32_t position) {
    const Merge* merge = FindMerge(workspace, position);
    if (merge == nullptr) return;
    heap.push_back({merge->rank, position, merge->token});
    std::ranges::push_heap(heap, kMergesLater);
  };
  for (int32_t position = 0; position < std::ssize(symbols); ++position) consider(position);
  while (!heap.empty()) {
    std::ranges::pop_heap(heap, kMergesLater);
    const Workspace::Candidate best = heap.back();
    heap.pop_back();
    // Candidates stay in the heap when a neighbouring merge overtakes them.
    const Merge* merge = FindMerge(workspace, best.position);
    if (merge == nullptr || merge->token != best.token) continue;
    Workspace::Symbol& left = symbols[best.position];
    Workspace::Symbol& right = symbols[left.next];
    left.token = best.token;
    left.next = right.next;
    right.token = kNone;
    if (left.next != kNone) symbols[left.next].previous = best.position;
    consider(left.previous);
    consider(best.position);
  }
}

}  // namespace conclave::text::bpe
