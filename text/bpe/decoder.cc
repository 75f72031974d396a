#include "text/bpe/decoder.h"

#include <charconv>
#include <cstdint>

#include "base/status.h"
#include "text/bpe/byte_alphabet.h"
#include "text/bpe/growth.h"
#include "text/bpe/normalizer.h"
#include "text/bpe/pattern.h"
#include "text/bpe/pre_tokenizer.h"

namespace conclave::text::bpe {
namespace {

using DecoderStage = Decoder::Stage;

std::string DecodeByteLevel(std::string_view spelling, bool /*opens_text*/) {
  return ReadSpeltBytes(spelling).value_or(std::string(spelling));
}

std::string DecodeByteFallback(std::string_view spelling, bool /*opens_text*/) {
  uint8_t byte = 0;
  if (spelling.size() == 6 && spelling.starts_with("<0x") && spelling.ends_with('>') &&
      std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr == &spelling[5]) {
    return {static_cast<char>(byte)};
  }
  return std::string(spelling);
}

// What `tokenizers` does when there is no decoder.
std::string JoinWithSpace(std::string_view spelling, bool opens_text) {
  return (opens_text ? "" : " ") + std::string(spelling);
}

absl::StatusOr<DecoderStage> ReadMetaspaceDecoder(const Setting& setting) {
  ASSIGN_OR_RETURN(const Metaspace metaspace, Metaspace::Read(setting));
  ASSIGN_OR_RETURN(const Pattern mark, Pattern::Literal(metaspace.replacement));
  const bool prepended = metaspace.prepend != Metaspace::Prepend::kNever;
  return [mark, prepended](std::string_view spelling, bool opens_text) {
    return mark.Replace(spelling, opens_text && prepended ? "" : " ");
  };
}

absl::StatusOr<DecoderStage> ReadReplace(const Setting& setting) {
  ASSIGN_OR_RETURN(const Normalizer::Stage replace, Normalizer::ReadReplace(setting));
  return [replace](std::string_view spelling, bool /*opens_text*/) { return replace(spelling); };
}

// Once the tokens are fused, this strips the whole text rather than each of them.
absl::StatusOr<DecoderStage> ReadStrip(const Setting& setting, bool fused) {
  ASSIGN_OR_RETURN(const std::string content, setting["content"].String());
  ASSIGN_OR_RETURN(const int32_t start, setting["start"].Integer());
  ASSIGN_OR_RETURN(const int32_t stop, setting["stop"].Integer());
  if (start > 1) return setting["start"].Unsupported();
  if (stop > 0) return setting["stop"].Unsupported();
  return [=](std::string_view bytes, bool opens_text) {
    const bool strips = start == 1 && (opens_text || !fused) && bytes.starts_with(content);
    return std::string(bytes.substr(strips ? content.size() : 0));
  };
}

// `fused` is whether an earlier stage joined all the tokens.
absl::StatusOr<DecoderStage> ReadDecoderStage(const Setting& setting, const std::string& type,
                                              bool fused) {
  if (type == "ByteFallback") return DecodeByteFallback;
  if (type == "ByteLevel") return DecodeByteLevel;
  if (type == "Metaspace") return ReadMetaspaceDecoder(setting);
  if (type == "Replace") return ReadReplace(setting);
  if (type == "Strip") return ReadStrip(setting, fused);
  return setting["type"].Unsupported();
}

}  // namespace

absl::StatusOr<Decoder> Decoder::Read(const Setting& setting) {
  ASSIGN_OR_RETURN(const std::vector<Setting> stages, setting.Stages("decoders"));
  Decoder decoder;
  if (setting.is_null()) decoder.stages_.emplace_back(JoinWithSpace);
  std::string joined_by;  // the last stage that joined some tokens, or all
  for (const Setting& stage : stages) {
    ASSIGN_OR_RETURN(const std::string type, stage["type"].String());
    const bool fused = joined_by == "ByteLevel" || joined_by == "Fuse";
    if (type != "Fuse") {
      if (!joined_by.empty() && !(fused && type == "Strip")) {
        return WithContext(stage["type"].Unsupported(), "after " + joined_by);
      }
      ASSIGN_OR_RETURN(decoder.stages_.emplace_back(), ReadDecoderStage(stage, type, fused));
    }
    if (type == "ByteFallback" || type == "ByteLevel" || type == "Fuse") joined_by = type;
  }
  return decoder;
}

absl::StatusOr<std::string> Decoder::Decode(std::string_view spelling, bool opens_text) const {
  std::string bytes(spelling);
  for (const DecoderStage& stage : stages_) {
    if (spelling.empty()) break;
    ASSIGN_OR_RETURN(bytes, stage(bytes, opens_text));
    RETURN_IF_ERROR(CheckGrowth(spelling.size(), bytes.size()));
  }
  return bytes;
}

}  // namespace conclave::text::bpe
