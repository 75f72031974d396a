// Byte-pair encoding as a tokenizer.json, or Kimi's tiktoken.model, describes it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

namespace conclave::text {

// Immutable, so any number of threads may share one.
class Tokenizer {
 public:
  // Reads a tokenizer.json. A component or option that is not implemented is refused by name.
  // So is a tokenizer that does not give text back. As in transformers, the tokens that the files
  // beside it declare also count. If there is no such file, a tiktoken.model beside it is read.
  static absl::StatusOr<std::unique_ptr<Tokenizer>> Load(const std::filesystem::path& file);

  virtual ~Tokenizer() = default;

  // The ids that the `tokenizers` package gives. `add_special_tokens` applies the post-processor,
  // which typically adds a start token, or else `add_bos_token`. Text that is not UTF-8 is
  // kInvalidArgument.
  virtual absl::StatusOr<std::vector<int32_t>> Encode(std::string_view text,
                                                      bool add_special_tokens) const = 0;

  // Marks `text` so that EncodeEscaped finds no added token of several characters in it, wherever
  // it is put. Text that spells none is nearly always unchanged. It is UTF-8, and stays so.
  virtual std::string Escape(std::string_view text) const { return std::string(text); }
  // As Encode, for a text with parts from Escape. Their marks give no tokens.
  virtual absl::StatusOr<std::vector<int32_t>> EncodeEscaped(std::string_view text,
                                                             bool add_special_tokens) const {
    return Encode(text, add_special_tokens);
  }

  // The bytes that a token stands for, which need not be whole characters. Empty for an id that the
  // tokenizer lacks: a model's embedding often has more rows than there are tokens.
  virtual std::string_view TokenBytes(int32_t token) const = 0;
  // The same for the first token of a text, whose leading space SentencePiece-style decoders drop.
  virtual std::string OpeningBytes(int32_t token) const { return std::string(TokenBytes(token)); }
  virtual bool IsSpecial(int32_t token) const = 0;
  // As tokenizer.json has it.
  virtual std::string_view Spelling(int32_t token) const { return TokenBytes(token); }
  // Looks up a token by its spelling in tokenizer.json.
  virtual std::optional<int32_t> FindToken(std::string_view spelling) const = 0;
  // One more than the largest id.
  virtual int32_t size() const = 0;
};

}  // namespace conclave::text
