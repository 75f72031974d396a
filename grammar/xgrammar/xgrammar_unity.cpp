// XGrammar as one translation unit, so that the headers which its files share are compiled once.
// The suffix keeps scripts/lint from reading the whole library.

#include <stdexcept>

#include "grammar/xgrammar/xgrammar_prelude.h"

#include <compiled_grammar.cc>
#include <earley_parser.cc>
#include <fsm.cc>
#include <fsm_builder.cc>
#include <grammar.cc>
#include <grammar_builder.cc>
#include <grammar_compiler.cc>
#include <grammar_functor.cc>
#include <grammar_matcher.cc>
#include <grammar_parser.cc>
#include <grammar_printer.cc>
#include <json_schema_converter.cc>
#include <regex_converter.cc>
#include <structural_tag.cc>
#include <suffix_automata.cc>
#include <support/recursion_guard.cc>
#include <testing.cc>
#include <tokenizer_info.cc>

namespace xgrammar {

std::optional<CompiledGrammar> CompileByParsing(size_t max_bytes, const Grammar& grammar,
                                                const TokenizerInfo& tokens) {
  struct TooLarge {};
  const RuleLevelCache rules(/*max_cache_memory_size=*/128 << 20);
  GrammarCompilerSub compiler(tokens, /*max_threads=*/1, rules);
  size_t bytes = 0;
  compiler.on_mask = [&](const AdaptiveTokenMask& mask) {
    bytes += MemorySize(mask);
    if (bytes > max_bytes) throw TooLarge();
  };
  try {
    return compiler.CompileGrammar(grammar);
  } catch (const TooLarge&) {
    return std::nullopt;
  }
}

std::optional<std::string> PatternOfFormat(const std::string& format) {
  struct Access : JSONSchemaConverter {
    using JSONSchemaConverter::JSONFormatToRegexPattern;
  };
  return Access::JSONFormatToRegexPattern(format);
}

// cmake/xgrammar.patch leaves these out: every schema is EBNF by the time XGrammar sees it.
std::optional<JSONFormat> JSONFormatFromString(const std::string& /*style*/) {
  return std::nullopt;
}

Grammar JSONSchemaToGrammar(const std::string& /*schema*/, bool /*any_whitespace*/,
                            std::optional<int> /*indent*/,
                            std::optional<std::pair<std::string, std::string>> /*separators*/,
                            bool /*strict*/, std::optional<int> /*max_spaces*/, bool /*any_order*/,
                            JSONFormat /*style*/, std::vector<std::string> /*excludes*/) {
  throw std::logic_error("a JSON Schema was not converted");
}

void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw std::runtime_error(message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int level,
                    const std::string& message) {
  if (level == XGRAMMAR_LOG_LEVEL_WARNING) conclave::grammar::OnXGrammarWarning(message);
}

}  // namespace xgrammar
