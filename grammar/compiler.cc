#include "grammar/compiler.h"

#include <cstdint>
#include <optional>
#include <utility>
#include <variant>

#include <xgrammar/compiler.h>

#include "base/printable.h"
#include "base/status.h"
#include "grammar/tables/token_tree.h"
#include "grammar/work_limit.h"
#include "grammar/xgrammar/xgrammar_hooks.h"

namespace conclave::grammar {
namespace {

constexpr std::chrono::seconds kLongestCompile{30};
constexpr size_t kMaxCompiledBytes = 256 << 20;

}  // namespace

// It is given no stop tokens, since each request has its own.
GrammarCompiler::GrammarCompiler(const std::vector<std::string>& vocabulary)
    : tokens_(std::make_shared<xgrammar::TokenizerInfo>(vocabulary, xgrammar::VocabType::RAW,
                                                        std::nullopt, std::vector<int32_t>())),
      tree_(std::make_shared<TokenTree>(tokens_->GetSortedDecodedVocab())) {}

absl::StatusOr<CompiledGrammar> GrammarCompiler::Compile(const std::string& source,
                                                         std::function<bool()> abandoned) const {
  CompiledGrammar compiled;
  RETURN_IF_ERROR(RunLimited({kLongestCompile, std::move(abandoned)}, [&] {
    const auto parsed = xgrammar::Grammar::DeserializeJSON(source);
    if (const auto* error = std::get_if<xgrammar::SerializationError>(&parsed)) {
      std::visit([](const auto& each) { throw each; }, *error);
    }
    std::optional<xgrammar::CompiledGrammar> tables = xgrammar::CompileWithin(
        kMaxCompiledBytes, std::get<xgrammar::Grammar>(parsed), *tokens_, *tree_);
    if (!tables) return;
    compiled.bytes = xgrammar::HeldBytes(*tables);
    compiled.tables = std::make_shared<xgrammar::CompiledGrammar>(*std::move(tables));
  }));
  if (!compiled.tables) {
    return InvalidArgument("it is too complex, and compiles to over {}",
                           PrintableBytes(kMaxCompiledBytes));
  }
  return compiled;
}

}  // namespace conclave::grammar
