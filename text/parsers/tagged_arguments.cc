#include "text/parsers/tagged_arguments.h"

#include <algorithm>
#include <utility>

#include "text/parsers/json_stream.h"

namespace conclave::text {
namespace {

std::string_view WithoutPadding(std::string_view text, std::string_view padding) {
  return text.substr(padding.find(text.front()) == std::string_view::npos ? 0 : 1);
}

}  // namespace

bool TaggedArguments::Read(std::string_view& text, bool ended, std::string& json) {
  while (!value_ || ReadValue(text, ended, json)) {
    if (is_cut_) return true;
    const Lookahead key = ReadKey(text, json);
    if (key.matched()) continue;
    const Lookahead end = MatchCallEnd(Lookahead(text).ThenSpaces());
    if (key.Or(end).ran_out() && !ended) return false;
    complete_ = end.matched();
    if (!has_members_) json += '{';
    if (complete_) json += '}';
    return true;
  }
  return false;
}

Lookahead TaggedArguments::ReadKey(std::string_view& text, std::string& json) {
  const ParameterSyntax& syntax = syntax_.parameter;
  std::string_view key;
  const Lookahead named = MatchKey(Lookahead(text).ThenSpaces(), key);
  const Lookahead opens_json = named.ThenIfAny(syntax.json_key_end);
  const Lookahead opens = named.Then(syntax.key_end).Or(opens_json);
  if (!opens.matched()) return opens;

  json += std::exchange(has_members_, true) ? ", \"" : "{\"";
  AppendJsonEscaped(key, json);
  json += "\": ";
  seen_.insert(tools_.Find(tool_, key));
  if (syntax.json_key_end.empty()) {
    value_.emplace(tools_.TypesOf(tool_, key));
  } else {
    value_.emplace(opens_json.matched() ? value_type::kAny ^ value_type::kString
                                        : value_type::kString);
  }
  skips_padding_ = true;
  value_is_empty_ = true;
  text = opens.rest();
  return opens;
}

bool TaggedArguments::ReadValue(std::string_view& text, bool ended, std::string& json) {
  if (!text.empty() && std::exchange(skips_padding_, false)) text = WithoutPadding(text, padding_);
  const std::string starts = std::string(padding_) + '<';
  while (!text.empty()) {
    const Lookahead end = MatchValueEnd(text, ended);
    if (end.ran_out() && !ended) return false;
    // Without line breaks to go by, the value may have lost its tag or may quote the markers.
    const Lookahead sequel = forced_ || syntax_.parameter.value_has_own_lines
                                 ? end.Refused()
                                 : MatchSequel(Lookahead(text));
    if (sequel.ran_out() && !end.matched() && !ended) return false;
    if (sequel.matched()) {
      is_cut_ = true;
      break;
    }
    if (end.matched()) {
      text = end.rest();
      value_->End(json);
      value_.reset();
      return true;
    }
    const size_t size = std::min(text.find_first_of(starts, 1), text.size());
    value_->Append(text.substr(0, size), json);
    value_is_empty_ = false;
    text.remove_prefix(size);
  }
  is_cut_ |= ended;
  if (is_cut_) value_->Cut(json);
  return is_cut_;
}

Lookahead TaggedArguments::MatchValueEnd(std::string_view text, bool ended) const {
  const ParameterSyntax& syntax = syntax_.parameter;
  const Lookahead start(WithoutPadding(text, padding_));
  // Nothing in a value is escaped, so the tag counts only if the call goes on properly after it.
  const Lookahead tag = start.Then(syntax.value_end);
  const Lookahead next =
      tag.ThenSpaces().Then(syntax.key_begin).Or(MatchCallEndInFull(tag.ThenSpaces()));
  if (next.matched() || (ended && tag.matched() && next.ran_out())) return tag;

  // Models forget the tag. Before the reply's end, only what starts a line can show that.
  const bool starts_line = syntax.value_has_own_lines && (text.front() == '\n' || value_is_empty_);
  const Lookahead sequel = starts_line && !forced_ ? MatchSequel(start) : start.Refused();
  if (sequel.matched()) return start;
  const Lookahead block_end = start.Then(syntax_.call_end).Then(syntax_.block_end);
  if (!block_end.ThenSpaces().ran_out()) return next.Or(sequel);
  return ended && block_end.matched() ? start : block_end.ThenSpaces();
}

Lookahead TaggedArguments::MatchSequel(const Lookahead& at) const {
  std::string_view key;
  const Lookahead named = MatchKey(at, key);
  const Lookahead opens =
      named.Then(syntax_.parameter.key_end).Or(named.ThenIfAny(syntax_.parameter.json_key_end));
  if (opens.matched()) {
    const ToolParameter* parameter = tools_.Find(tool_, key);
    return parameter == nullptr || seen_.contains(parameter) ? opens.Refused() : opens;
  }
  Lookahead between = at.Then(syntax_.call_end);
  if (!syntax_.calls_share_block) {
    between = between.Then(syntax_.block_end).ThenSpaces().Then(syntax_.block_begin);
  }
  return opens.Or(between.ThenSpaces().Then(syntax_.call_begin));
}

Lookahead TaggedArguments::MatchKey(const Lookahead& at, std::string_view& key) const {
  const char stops[] = {syntax_.parameter.key_end.front(), '\n'};
  return at.Then(syntax_.parameter.key_begin).ThenWord({stops, std::size(stops)}, key);
}

Lookahead TaggedArguments::MatchCallEnd(const Lookahead& at) const {
  return at.Then(syntax_.call_end).Or(at.ThenIfAny(syntax_.block_end));
}

Lookahead TaggedArguments::MatchCallEndInFull(const Lookahead& at) const {
  const Lookahead end = at.Then(syntax_.call_end);
  return end.Then(syntax_.block_end)
      .Or(end.ThenSpaces().Then(syntax_.call_begin))
      .Or(end.ThenSpaces().ThenIfAny(syntax_.block_begin))
      .Or(at.ThenIfAny(syntax_.block_end));
}

}  // namespace conclave::text
