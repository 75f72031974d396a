#include "text/bpe/normalizer.h"

#include "base/status.h"
#include "base/unicode.h"
#include "text/bpe/byte_alphabet.h"
#include "text/bpe/growth.h"
#include "text/bpe/pattern.h"

namespace conclave::text::bpe {
namespace {

using NormalizerStage = Normalizer::Stage;

std::string Lowercase(std::string_view text) {
  std::string lower;
  for (size_t at = 0; at < text.size();) AppendLowercase(NextCharacter(text, at), lower);
  return lower;
}

absl::StatusOr<NormalizerStage> ReadPrepend(const Setting& setting) {
  ASSIGN_OR_RETURN(const std::string prefix, setting["prepend"].String());
  return [prefix](std::string_view text) { return text.empty() ? "" : prefix + std::string(text); };
}

absl::StatusOr<NormalizerStage> ReadStrip(const Setting& setting) {
  ASSIGN_OR_RETURN(const bool left, setting["strip_left"].Flag(true));
  ASSIGN_OR_RETURN(const bool right, setting["strip_right"].Flag(true));
  return [left, right](std::string_view text) {
    if (left) text = TrimStart(text, IsWhiteSpace);
    if (right) text = TrimEnd(text, IsWhiteSpace);
    return std::string(text);
  };
}

absl::StatusOr<NormalizerStage> ReadNormalizerStage(const Setting& setting) {
  ASSIGN_OR_RETURN(const std::string type, setting["type"].String());
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    const NormalForm form{.composed = type.ends_with('C'), .compatible = type[2] == 'K'};
    return [form](std::string_view text) { return ToNormalForm(text, form); };
  }
  if (type == "ByteLevel") return SpellBytes;
  if (type == "Lowercase") return Lowercase;
  if (type == "Prepend") return ReadPrepend(setting);
  if (type == "Replace") return Normalizer::ReadReplace(setting);
  if (type == "Strip") return ReadStrip(setting);
  return setting["type"].Unsupported();
}

}  // namespace

absl::StatusOr<NormalizerStage> Normalizer::ReadReplace(const Setting& setting) {
  ASSIGN_OR_RETURN(const Pattern pattern, Pattern::Read(setting["pattern"]));
  ASSIGN_OR_RETURN(const std::string content, setting["content"].String());
  return [pattern, content](std::string_view text) { return pattern.Replace(text, content); };
}

absl::StatusOr<Normalizer> Normalizer::Read(const Setting& setting) {
  ASSIGN_OR_RETURN(const std::vector<Setting> stages, setting.Stages("normalizers"));
  Normalizer normalizer;
  for (const Setting& stage : stages) {
    ASSIGN_OR_RETURN(normalizer.stages_.emplace_back(), ReadNormalizerStage(stage));
  }
  return normalizer;
}

absl::StatusOr<std::string> Normalizer::Normalize(std::string_view text) const {
  std::string normal(text);
  for (const NormalizerStage& stage : stages_) {
    ASSIGN_OR_RETURN(normal, stage(normal));
    RETURN_IF_ERROR(CheckGrowth(text.size(), normal.size()));
  }
  return normal;
}

}  // namespace conclave::text::bpe
