#include "text/parsers/call_writer.h"

#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "text/parsers/call_syntax.h"
#include "text/parsers/gemma_values.h"

namespace conclave::text {
namespace {

OrderedJson ObjectOf(const std::string& arguments) {
  OrderedJson object = ParseOrderedJson(arguments).value_or(OrderedJson());
  if (!object.is_object()) object = {{"arguments", arguments}};
  return object;
}

void WriteParameters(const CallSyntax& syntax, const OrderedJson& object, std::string& out) {
  const ParameterSyntax& tags = syntax.parameter;
  const std::string_view line = tags.value_has_own_lines ? "\n" : "";
  for (const auto& [key, value] : object.get_ref<const OrderedJson::object_t&>()) {
    std::string key_end(value.is_string() || tags.json_key_end.empty() ? tags.key_end
                                                                       : tags.json_key_end);
    // A dialect with nothing between its calls has no line breaks inside them either.
    if (syntax.separator.empty()) std::erase(key_end, '\n');
    out.append(tags.key_begin).append(key).append(key_end).append(line);
    out.append(value.is_string() ? value.get<std::string>() : value.dump());
    out.append(line).append(tags.value_end).append(syntax.separator);
  }
}

}  // namespace

std::string WriteArguments(CallDialect dialect, const std::string& arguments) {
  const CallSyntax& syntax = SyntaxOf(dialect);
  if (syntax.has_json_arguments() && !syntax.has_gemma_values) return arguments;
  std::string out;
  syntax.has_gemma_values ? WriteGemmaValue(ObjectOf(arguments), out)
                          : WriteParameters(syntax, ObjectOf(arguments), out);
  return out;
}

std::string WriteCalls(CallDialect dialect, std::span<const WholeCall> calls) {
  const CallSyntax& syntax = SyntaxOf(dialect);
  std::string out;
  for (const WholeCall& call : calls) {
    const bool is_first = &call == &calls.front();
    if (!is_first) out += syntax.separator;
    if (is_first || !syntax.calls_share_block)
      out.append(syntax.block_begin.usual).append(syntax.list_begin);
    out.append(syntax.call_begin).append(syntax.name_prefix).append(call.name);
    if (syntax.numbers_calls) out += fmt::format(":{}", &call - calls.data());
    out += syntax.name_end;
    out += WriteArguments(dialect, call.arguments);
    out += syntax.call_end;
    if (&call == &calls.back() || !syntax.calls_share_block) out += syntax.block_end.usual;
  }
  return out;
}

std::string DescribeTools(CallDialect dialect, std::span<const std::string> tools) {
  const WholeCall example = {"tool_name", R"({"parameter_name": "value"})"};
  return fmt::format(
      "## Tools\n\nYou can call these tools. Each line describes one, with a JSON Schema of its "
      "parameters:\n\n{}\n\nTo call a tool, write exactly this form, with the tool's name and "
      "arguments, and then end your turn:\n\n{}",
      fmt::join(tools, "\n"), WriteCalls(dialect, {&example, 1}));
}

}  // namespace conclave::text
