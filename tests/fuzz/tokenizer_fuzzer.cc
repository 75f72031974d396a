// The input is a tokenizer.json. One that loads then encodes some text, its own source included.

#include "tests/fuzz/fuzz_target.h"
#include "tests/temporary_folder.h"
#include "text/tokenizer.h"

namespace conclave {
namespace {

void Fuzz(std::string_view input) {
  static const TemporaryFolder folder;
  const auto loaded = text::Tokenizer::Load(folder.Write("tokenizer.json", input));
  if (!Accepted(loaded.status())) return;

  const text::Tokenizer& tokenizer = **loaded;
  constexpr std::string_view kText = " ab  aab<s>Ba, 1234\r\n\té e\u0301 你好 </s> ";
  for (const std::string_view text : {kText, input.substr(0, 256), std::string_view()}) {
    const auto tokens = tokenizer.Encode(text, /*add_special_tokens=*/true);
    if (!tokens.ok()) continue;
    for (const int32_t token : *tokens) {
      CONCLAVE_CHECK(token >= 0);
      tokenizer.TokenBytes(token);
      tokenizer.OpeningBytes(token);
    }
  }
}

}  // namespace
}  // namespace conclave

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  conclave::Fuzz(conclave::AsText(data, size));
  return 0;
}
