// For grammar_growth.py: reads one constraint a line, as JSON, and writes what each stage costs.
#include <chrono>
#include <iostream>
#include <random>
#include <span>
#include <string>
#include <vector>

#include <google/protobuf/util/json_util.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/status.h"
#include "conclave/v1/inference.pb.h"
#include "grammar/constraint.h"
#include "grammar/cursor.h"
#include "grammar/work_limit.h"
#include "text/parsers/forced_call.h"
#include "text/tokenizer.h"

namespace conclave::grammar {
namespace {

constexpr int kMaxTokens = 100;

// Adds the processor time of `work` to `seconds`.
auto Timed(Json& seconds, auto work) {
  const std::chrono::nanoseconds start = ProcessorTimeOfThread();
  auto result = work();
  const std::chrono::duration<double> taken = ProcessorTimeOfThread() - start;
  seconds = seconds.get<double>() + taken.count();
  return result;
}

// A v1::Constraint, or else `tools`, which maps names to schemas, and a `dialect`.
absl::StatusOr<v1::Constraint> ConstraintOf(const Json& request) {
  v1::Constraint constraint;
  if (!request.contains("tools")) {
    const bool ok = google::protobuf::util::JsonStringToMessage(request.dump(), &constraint).ok();
    if (!ok) return InvalidArgument("the line is no constraint");
    return constraint;
  }
  std::vector<text::ToolSchema> schemas;
  for (const auto& [name, schema] : request["tools"].items())
    schemas.push_back({name, schema, true});
  ASSIGN_OR_RETURN(const auto tools, text::ToolSet::Create(std::move(schemas)));
  ASSIGN_OR_RETURN(*constraint.mutable_structural_tag(),
                   text::ForcedCallTag(*tools, {.dialect = request["dialect"]}));
  return constraint;
}

int32_t Draw(std::span<const uint32_t> mask, int32_t tokens, std::mt19937& random) {
  std::vector<int32_t> allowed;
  for (int32_t token = 0; token < tokens; ++token) {
    if ((mask[token / 32] >> token % 32 & 1) != 0) allowed.push_back(token);
  }
  return allowed[random() % allowed.size()];
}

absl::Status Measure(const Json& request, const GrammarCompiler& compiler, int32_t end,
                     Json& cost) {
  ASSIGN_OR_RETURN(const v1::Constraint constraint, ConstraintOf(request));
  cost["bytes"] = constraint.ByteSizeLong();
  ASSIGN_OR_RETURN(const std::string source,
                   Timed(cost["convert"], [&] { return GrammarSource(constraint); }));
  cost["source_bytes"] = source.size();
  ASSIGN_OR_RETURN(const CompiledGrammar grammar,
                   Timed(cost["compile"], [&] { return compiler.Compile(source, nullptr); }));
  cost["compiled_bytes"] = grammar.bytes;
  GrammarCursor cursor(grammar, {.end_tokens = {end}, .stop_tokens = {end}});
  std::mt19937 random(0);
  std::vector<int32_t> last;
  for (int count = 1; count <= kMaxTokens && last != std::vector{end}; ++count) {
    RETURN_IF_ERROR(Timed(cost["masks"], [&] { return cursor.Advance(last, {}); }));
    cost["tokens"] = count;
    last = {Draw(cursor.mask(0), end + 1, random)};
  }
  return absl::OkStatus();
}

absl::Status Run(const char* tokenizer_file) {
  ASSIGN_OR_RETURN(const auto tokenizer, text::Tokenizer::Load(tokenizer_file));
  const int32_t end = tokenizer->size();
  std::vector<std::string> vocabulary(end + 1);
  for (int32_t token = 0; token < end; ++token) {
    if (!tokenizer->IsSpecial(token)) vocabulary[token] = tokenizer->TokenBytes(token);
  }
  const GrammarCompiler compiler(vocabulary);
  for (std::string line; std::getline(std::cin, line);) {
    ASSIGN_OR_RETURN(const Json request, ParseJson(line));
    Json cost = {{"convert", 0.0}, {"compile", 0.0}, {"masks", 0.0}, {"tokens", 1}};
    cost["refusal"] = Message(Measure(request, compiler, end, cost));
    std::cout << cost.dump() << std::endl;
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace conclave::grammar

int main(int argc, char** argv) {
  const absl::Status status = argc == 2 ? conclave::grammar::Run(argv[1])
                                        : absl::InvalidArgumentError("name a tokenizer.json");
  if (!status.ok()) std::cerr << conclave::Message(status) << '\n';
  return status.ok() ? 0 : 1;
}
