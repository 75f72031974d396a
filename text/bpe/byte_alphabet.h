// Byte-level vocabularies spell each byte as one visible character.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace conclave::text::bpe {

std::string SpellBytes(std::string_view bytes);
// Nothing if a character is outside the alphabet.
std::optional<std::string> ReadSpeltBytes(std::string_view spelling);

}  // namespace conclave::text::bpe
