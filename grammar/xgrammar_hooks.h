// What grammar/xgrammar_unity.cpp adds to XGrammar.
#pragma once

#include <optional>
#include <string>

namespace xgrammar {

class CompiledGrammar;
class Grammar;
class TokenizerInfo;

// Works on the calling thread. Rules that are alike share their work, but only within the grammar,
// so that no client's masks depend on what another has sent.
CompiledGrammar CompileAlone(const Grammar& grammar, const TokenizerInfo& tokens);

// Nothing for a format that it does not know.
std::optional<std::string> PatternOfFormat(const std::string& format);

}  // namespace xgrammar

namespace conclave {

// XGrammar calls this from its loops and recursions. Throws when the work must stop.
void OnXGrammarProgress();
void OnXGrammarWarning(const std::string& message);

}  // namespace conclave
