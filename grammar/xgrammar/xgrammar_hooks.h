// What the .cpp files of grammar/xgrammar and grammar/tables add to XGrammar.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

namespace conclave::grammar {
struct TokenTree;
}  // namespace conclave::grammar

namespace xgrammar {

class CompiledGrammar;
class Grammar;
class TokenizerInfo;

// Works on the calling thread, and shares nothing between grammars, so that no client's masks
// depend on what another has sent. It gives up if its tables pass `max_bytes`. `tree` is made of
// `tokens`.
std::optional<CompiledGrammar> CompileWithin(size_t max_bytes, const Grammar& source,
                                             const TokenizerInfo& tokens,
                                             const conclave::grammar::TokenTree& tree);
// XGrammar's own, slower way. CompileWithin leaves to it the grammars with lazy rules or budgets.
// It gives up as soon as its masks alone pass `max_bytes`.
std::optional<CompiledGrammar> CompileByParsing(size_t max_bytes, const Grammar& grammar,
                                                const TokenizerInfo& tokens);
// Does all of the compiling that needs no vocabulary, so that it fails here if anywhere. That also
// refuses a grammar that names tokens by their ids.
void Rehearse(const Grammar& grammar);
// MemorySizeBytes, and what that leaves out for each state.
size_t HeldBytes(const CompiledGrammar& compiled);

// With `in_json`, for the same texts as they stand between the quotes of a JSON string. It throws
// for what is more than rules, repeats, texts and classes of characters.
std::string EbnfOfText(const Grammar& grammar, bool in_json);

// Nothing for a format that it does not know.
std::optional<std::string> PatternOfFormat(const std::string& format);

}  // namespace xgrammar

namespace conclave::grammar {

// XGrammar calls this from its loops and recursions. Throws when the work must stop.
void OnXGrammarProgress();
void OnXGrammarWarning(const std::string& message);

}  // namespace conclave::grammar
