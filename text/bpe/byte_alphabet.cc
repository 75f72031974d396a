#include "text/bpe/byte_alphabet.h"

#include <array>
#include <cstdint>

#include "base/unicode.h"

namespace conclave::text::bpe {
namespace {

// Visible Latin-1 characters stand for themselves. The other bytes are numbered from U+0100.
constexpr auto kCharacterOfByte = [] {
  std::array<char32_t, 256> characters{};
  char32_t next_spare = 0x100;
  for (char32_t byte = 0; byte < characters.size(); ++byte) {
    const bool visible = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
    characters[byte] = visible ? byte : next_spare++;
  }
  return characters;
}();

constexpr auto kByteOfCharacter = [] {
  std::array<int16_t, 0x200> bytes{};
  bytes.fill(-1);
  for (int16_t byte = 0; byte < 256; ++byte) bytes[kCharacterOfByte[byte]] = byte;
  return bytes;
}();

}  // namespace

std::string SpellBytes(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) {
    AppendCharacter(kCharacterOfByte[static_cast<uint8_t>(byte)], spelling);
  }
  return spelling;
}

std::optional<std::string> ReadSpeltBytes(std::string_view spelling) {
  std::string bytes;
  for (size_t at = 0; at < spelling.size();) {
    const char32_t character = NextCharacter(spelling, at);
    if (character >= kByteOfCharacter.size() || kByteOfCharacter[character] < 0)
      return std::nullopt;
    bytes += static_cast<char>(kByteOfCharacter[character]);
  }
  return bytes;
}

}  // namespace conclave::text::bpe
