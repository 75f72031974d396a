// Turns a call's list of tagged parameters into a JSON object, as it arrives.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "text/parsers/call_syntax.h"
#include "text/parsers/lookahead.h"
#include "text/parsers/tagged_value.h"
#include "text/parsers/tool_set.h"

namespace conclave::text {

class TaggedArguments {
 public:
  // `syntax` and `tools` must outlive this object. `forced` is whether a grammar holds the call.
  TaggedArguments(const CallSyntax& syntax, const ToolSet& tools, std::string_view tool,
                  bool forced)
      : syntax_(syntax), tools_(tools), tool_(tool), forced_(forced) {}

  // Takes what it can from the front of `text`, which is all that is left if `ended`. Returns true
  // at the first text that is not a parameter.
  bool Read(std::string_view& text, bool ended, std::string& json);
  // Whether that text was the call's end. If not, the object is left open.
  bool complete() const { return complete_; }

 private:
  // Begins a value if a key comes next, and returns the match.
  Lookahead ReadKey(std::string_view& text, std::string& json);
  // Returns true if the value has ended.
  bool ReadValue(std::string_view& text, bool ended, std::string& json);
  // Matches what ends the value at the start of `text`, if anything does.
  Lookahead MatchValueEnd(std::string_view text, bool ended) const;
  // Matches a parameter that the call still lacks, or the call's end and the start of another.
  Lookahead MatchSequel(const Lookahead& at) const;
  // Matches up to the end of the key's name.
  Lookahead MatchKey(const Lookahead& at, std::string_view& key) const;
  Lookahead MatchCallEnd(const Lookahead& at) const;
  // The same, if the block's end or another call follows.
  Lookahead MatchCallEndInFull(const Lookahead& at) const;

  const CallSyntax& syntax_;
  const ToolSet& tools_;
  std::string tool_;
  bool forced_;
  std::set<const ToolParameter*> seen_;
  std::optional<TaggedValue> value_;
  // One of these bytes at either end is not part of a value.
  std::string_view padding_ = syntax_.parameter.value_has_own_lines ? "\n" : "";
  bool value_is_empty_ = true;
  bool has_members_ = false;
  bool skips_padding_ = false;
  bool is_cut_ = false;  // inside a value
  bool complete_ = false;
};

}  // namespace conclave::text
