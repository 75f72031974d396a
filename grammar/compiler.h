// Works out ahead of time which tokens each state of a grammar allows.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

namespace xgrammar {
class CompiledGrammar;
class TokenizerInfo;
}  // namespace xgrammar

namespace conclave::grammar {

struct TokenTree;

// Immutable, and cheap to copy.
struct CompiledGrammar {
  std::shared_ptr<const xgrammar::CompiledGrammar> tables;
  size_t bytes = 0;
};

// Any number of threads may share one.
class GrammarCompiler {
 public:
  // As in control::Welcome. This takes a while, since it sorts the tokens.
  explicit GrammarCompiler(const std::vector<std::string>& vocabulary);

  // `source` is from GrammarSource. One that costs too much is kInvalidArgument. `abandoned` may be
  // null; it is asked now and then, and gives kCancelled.
  absl::StatusOr<CompiledGrammar> Compile(const std::string& source,
                                          std::function<bool()> abandoned) const;

 private:
  std::shared_ptr<const xgrammar::TokenizerInfo> tokens_;
  std::shared_ptr<const TokenTree> tree_;
};

}  // namespace conclave::grammar
