#include "text/tokenizer.h"

#include <algorithm>
#include <map>

#include <absl/strings/str_replace.h>

#include "base/memory_budget.h"
#include "base/printable.h"
#include "base/status.h"
#include "base/unicode.h"
#include "text/bpe/added_tokens.h"
#include "text/bpe/declared_tokens.h"
#include "text/bpe/decoder.h"
#include "text/bpe/model.h"
#include "text/bpe/normalizer.h"
#include "text/bpe/post_processor.h"
#include "text/bpe/pre_tokenizer.h"
#include "text/bpe/round_trip.h"
#include "text/bpe/tiktoken_file.h"
#include "text/bpe/tokenizer_file.h"

namespace conclave::text {
namespace {

// While a word is merged, each of its bytes may be a token, a symbol and two candidates.
constexpr size_t kWorkingBytesOfAByte = 44;
// Normalizing copies the text, and spelling its bytes as characters may double it.
constexpr size_t kCopiesOfText = 3;

// A noncharacter. After the first character of an added token, it keeps the token from being found.
// Where the text itself has one, it is doubled.
constexpr std::string_view kEscapeMark = "\uFDD0";

std::string WithoutEscapeMarks(std::string_view text) {
  const std::string mark(kEscapeMark);
  return absl::StrReplaceAll(std::string(text), {{mark + mark, mark}, {mark, ""}});
}

class BpeTokenizer final : public Tokenizer {
 public:
  // Truncation and padding are left over from training. transformers switches them off too.
  absl::Status Read(bpe::TokenizerFile file, const bpe::DeclaredTokens& declared) {
    ASSIGN_OR_RETURN(model_, bpe::Model::Read(file));
    ASSIGN_OR_RETURN(normalizer_, bpe::Normalizer::Read(file["normalizer"]));
    ASSIGN_OR_RETURN(pre_tokenizer_, bpe::PreTokenizer::Read(file["pre_tokenizer"]));
    ASSIGN_OR_RETURN(post_processor_, bpe::PostProcessor::Read(file["post_processor"]));
    ASSIGN_OR_RETURN(decoder_, bpe::Decoder::Read(file["decoder"]));
    ASSIGN_OR_RETURN(
        added_, ReadAddedTokens(file["added_tokens"], declared.tokens, vocabulary(), normalizer_));
    if (declared.start_token && post_processor_.before.empty()) {
      post_processor_.before = {added_.at(*declared.start_token).id};
    }
    raw_finder_ = bpe::AddedTokenFinder(added_, /*normalized=*/false);
    normalized_finder_ = bpe::AddedTokenFinder(added_, /*normalized=*/true);
    RETURN_IF_ERROR(TabulateTokens());
    return ProveRoundTrip(normalizer_, pre_tokenizer_, model_, decoder_);
  }

  absl::StatusOr<std::vector<int32_t>> Encode(std::string_view text,
                                              bool add_special_tokens) const override {
    return EncodeText(text, add_special_tokens, /*is_escaped=*/false);
  }

  std::string Escape(std::string_view text) const override {
    std::string escaped;
    for (size_t end = 0; end < text.size();) {
      const std::string_view rest = text.substr(end);
      const size_t start = end;
      NextCharacter(text, end);
      escaped += rest.substr(0, end - start);
      if (rest.starts_with(kEscapeMark) || raw_finder_.LongestPrefix(rest) != nullptr ||
          normalized_finder_.LongestPrefix(rest) != nullptr) {
        escaped += kEscapeMark;
      }
    }
    return escaped;
  }

  absl::StatusOr<std::vector<int32_t>> EncodeEscaped(std::string_view text,
                                                     bool add_special_tokens) const override {
    return EncodeText(text, add_special_tokens, /*is_escaped=*/true);
  }

  std::string_view TokenBytes(int32_t token) const override {
    return Has(token) ? bytes_[token] : std::string_view();
  }

  std::string OpeningBytes(int32_t token) const override {
    // This cannot fail, because the same spelling was decoded while loading.
    return decoder_.Decode(Spelling(token), /*opens_text=*/true).value_or("");
  }

  bool IsSpecial(int32_t token) const override { return Has(token) && special_[token]; }

  std::string_view Spelling(int32_t token) const override {
    const auto added = added_spellings_.find(token);
    return added == added_spellings_.end() ? vocabulary().Spelling(token) : added->second;
  }

  std::optional<int32_t> FindToken(std::string_view spelling) const override {
    const auto added = added_.find(spelling);
    return added == added_.end() ? vocabulary().Find(spelling) : added->second.id;
  }

  int32_t size() const override { return static_cast<int32_t>(special_.size()); }

 private:
  const bpe::Vocabulary& vocabulary() const { return model_.vocabulary(); }
  bool Has(int32_t token) const { return token >= 0 && token < size(); }

  absl::StatusOr<std::vector<int32_t>> EncodeText(std::string_view text, bool add_special_tokens,
                                                  bool is_escaped) const {
    if (const size_t valid = ValidUtf8PrefixSize(text); valid < text.size()) {
      return InvalidArgument("the text is not UTF-8 at byte {}", valid);
    }
    std::vector<int32_t> ids;
    if (add_special_tokens) ids = post_processor_.before;
    bpe::Model::Workspace workspace;
    MemoryCharge memory = MemoryCharge::ForThisThread();
    RETURN_IF_ERROR(memory.Take(kCopiesOfText * text.size()));
    size_t longest_word = 0;
    const auto merge = [&](bpe::Piece word) {
      longest_word = std::max(longest_word, word.text.size());
      RETURN_IF_ERROR(memory.GrowTo(kCopiesOfText * text.size() +
                                    longest_word * kWorkingBytesOfAByte +
                                    2 * ids.capacity() * sizeof(int32_t)));
      model_.Encode(word.text, workspace, ids);
      return absl::OkStatus();
    };
    const auto split = [&](bpe::Piece piece) {
      if (!is_escaped) return pre_tokenizer_.Split(piece, merge);
      return pre_tokenizer_.Split({WithoutEscapeMarks(piece.text), piece.starts_input}, merge);
    };
    const auto normalize = [&](bpe::Piece piece) -> absl::Status {
      ASSIGN_OR_RETURN(const std::string normal, normalizer_.Normalize(piece.text));
      return normalized_finder_.Split({normal, piece.starts_input}, ids, split);
    };
    RETURN_IF_ERROR(raw_finder_.Split({text, /*starts_input=*/true}, ids, normalize));
    if (add_special_tokens) {
      ids.insert(ids.end(), post_processor_.after.begin(), post_processor_.after.end());
    }
    return ids;
  }

  absl::Status TabulateTokens() {
    special_.resize(vocabulary().id_limit());
    for (const auto& [spelling, token] : added_) {
      special_.resize(std::max(size(), token.id + 1));
      special_[token.id] = token.special;
      added_spellings_[token.id] = token.text;
    }
    for (int32_t token = 0; token < size(); ++token) {
      ASSIGN_OR_RETURN(const std::string bytes,
                       decoder_.Decode(Spelling(token), /*opens_text=*/false));
      bytes_.Append(bytes);
    }
    return absl::OkStatus();
  }

  bpe::Model model_;
  bpe::Normalizer normalizer_;
  bpe::PreTokenizer pre_tokenizer_;
  bpe::PostProcessor post_processor_;
  bpe::Decoder decoder_;
  bpe::AddedTokens added_;
  bpe::AddedTokenFinder raw_finder_;
  bpe::AddedTokenFinder normalized_finder_;
  // By id.
  std::map<int32_t, std::string_view> added_spellings_;
  bpe::StringTable bytes_;
  std::vector<bool> special_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Load(const std::filesystem::path& file) {
  absl::StatusOr<bpe::TokenizerFile> contents = bpe::ReadTokenizerFile(file);
  std::string name = file.filename();
  if (absl::IsNotFound(contents.status())) {
    contents = bpe::ReadTiktokenFolder(file.parent_path());
    name = bpe::kTiktokenFile;
  }
  if (absl::IsNotFound(contents.status())) {
    return NotFound(
        "expected {}, found no such file. Copy it from the base model, or have transformers save "
        "the tokenizer again",
        Printable(file.string()));
  }
  RETURN_IF_ERROR(contents.status());
  ASSIGN_OR_RETURN(const bpe::DeclaredTokens declared, bpe::ReadDeclaredTokens(file.parent_path()));
  auto tokenizer = std::make_unique<BpeTokenizer>();
  RETURN_IF_ERROR(WithContext(tokenizer->Read(*std::move(contents), declared), Printable(name)));
  return tokenizer;
}

}  // namespace conclave::text
