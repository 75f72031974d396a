#pragma once

#include <string>
#include <string_view>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

namespace conclave::text::bpe {

// tokenizer.json's expressions are in Oniguruma's Ruby syntax. PCRE2 compiles most of them as they
// stand, but gives several constructs another meaning. This rewrites those, or refuses them.
// `is_script` says whether a property's name is that of a script.
absl::StatusOr<std::string> TranslateToPcre2(std::string_view expression,
                                             absl::FunctionRef<bool(std::string_view)> is_script);

}  // namespace conclave::text::bpe
