#include "text/bpe/round_trip.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include "base/printable.h"
#include "base/status.h"
#include "base/unicode.h"
#include "text/bpe/byte_alphabet.h"

namespace conclave::text::bpe {
namespace {

constexpr const char* kSpaceMark = "▁";
// Each has a space, by whose spelling a vocabulary's kind is known.
constexpr auto kSamples = std::to_array<std::string_view>(
    {"one line of text", "if (x[12] > 3.5):\n    y = \"it's\"\n\n\tend", "да, 你好 🙂 so"});

bool SpellsByBytes(const Vocabulary& vocabulary, std::string_view text) {
  return std::ranges::all_of(
      text, [&](char byte) { return vocabulary.Find(SpellBytes({&byte, 1})).has_value(); });
}

// As SentencePiece does, with a token for each byte of a character that it lacks.
bool SpellsByCharacters(const Vocabulary& vocabulary, std::string_view text) {
  const auto has_fallback = [&](char byte) {
    return vocabulary.Find(fmt::format("<0x{:02X}>", static_cast<uint8_t>(byte))).has_value();
  };
  while (!text.empty()) {
    const std::string_view character = text.substr(0, FirstSequence(text).size);
    text.remove_prefix(character.size());
    if (vocabulary.Find(character == " " ? kSpaceMark : character)) continue;
    if (!std::ranges::all_of(character, has_fallback)) return false;
  }
  return true;
}

// Undoes what a normalizer does only to suit the vocabulary's spelling.
std::string AsPlainText(const std::string& normal) {
  return absl::StrReplaceAll(ReadSpeltBytes(normal).value_or(normal), {{kSpaceMark, " "}});
}

// Added tokens are left out: they may take the spaces around them, and rightly.
absl::StatusOr<std::string> EncodeAndDecode(std::string_view normal,
                                            const PreTokenizer& pre_tokenizer, const Model& model,
                                            const Decoder& decoder) {
  std::vector<int32_t> ids;
  Model::Workspace workspace;
  RETURN_IF_ERROR(pre_tokenizer.Split({normal, /*starts_input=*/true}, [&](Piece word) {
    model.Encode(word.text, workspace, ids);
    return absl::OkStatus();
  }));
  std::string text;
  for (const int32_t id : ids) {
    ASSIGN_OR_RETURN(const std::string bytes,
                     decoder.Decode(model.vocabulary().Spelling(id), text.empty()));
    text += bytes;
  }
  return text;
}

}  // namespace

absl::Status ProveRoundTrip(const Normalizer& normalizer, const PreTokenizer& pre_tokenizer,
                            const Model& model, const Decoder& decoder) {
  const Vocabulary& vocabulary = model.vocabulary();
  for (const std::string_view sample : kSamples) {
    if (!SpellsByBytes(vocabulary, sample) && !SpellsByCharacters(vocabulary, sample)) continue;
    ASSIGN_OR_RETURN(const std::string normal, normalizer.Normalize(sample));
    ASSIGN_OR_RETURN(std::string back, EncodeAndDecode(normal, pre_tokenizer, model, decoder));
    std::string wanted = AsPlainText(normal);
    absl::StripAsciiWhitespace(&wanted);
    absl::StripAsciiWhitespace(&back);
    // No sound normalizer runs the words together.
    if (back == wanted && back.find(' ') != std::string::npos) continue;
    return InvalidArgument(
        "expected the tokenizer to give \"{}\" back, found \"{}\". Its normalizer, pre_tokenizer "
        "or decoder does not suit its vocabulary, as when transformers has saved it under the "
        "wrong tokenizer_class. Copy the file from the base model",
        Printable(sample), Printable(back));
  }
  return absl::OkStatus();
}

}  // namespace conclave::text::bpe
