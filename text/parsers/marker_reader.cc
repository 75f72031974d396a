#include "text/parsers/marker_reader.h"

#include <algorithm>
#include <optional>

#include "text/parsers/call_object.h"
#include "text/parsers/call_syntax.h"
#include "text/parsers/gemma_values.h"
#include "text/parsers/json_stream.h"
#include "text/parsers/tagged_arguments.h"

namespace conclave::text {
namespace {

// Room for a prefix and a number beside the longest name.
constexpr size_t kMaxCallIdBytes = Lookahead::kMaxWordBytes + 32;

// "functions.NAME:12" is the whole form, and models leave out either end.
std::string_view NameInCallId(std::string_view id, std::string_view prefix) {
  if (id.starts_with(prefix)) id.remove_prefix(prefix.size());
  const size_t colon = id.find_last_not_of("0123456789");
  return colon != std::string_view::npos && id[colon] == ':' ? id.substr(0, colon) : id;
}

class MarkerReader final : public ReplyReader {
 public:
  explicit MarkerReader(const OutputParser::Options& options)
      : ReplyReader(options,
                    /*holds_end_of_content=*/options.tools && !options.keeps_trailing_space),
        syntax_(SyntaxOf(options_.dialect)),
        name_stops_(std::string(kNameStops).append(syntax_.further_name_stops)),
        call_starts_(syntax_.lists_objects()               ? "<[{"
                     : syntax_.call_begin.starts_with('[') ? "["
                                                           : "<"),
        state_(options_.start == ReplyStart::kContent ? &MarkerReader::ReadContent
                                                      : &MarkerReader::ReadOpening) {
    reasoning_.FollowMarker();
    if (options_.follows_marker) content_.FollowMarker();
  }

  bool in_reasoning() const override {
    return state_ == &MarkerReader::ReadReasoning ||
           (state_ == &MarkerReader::ReadOpening && options_.start == ReplyStart::kReasoning);
  }

 private:
  using State = bool (MarkerReader::*)();

  bool Enter(State state) {
    state_ = state;
    return true;
  }

  bool Step() override { return (this->*state_)(); }

  // A model may open its reasoning even if the prompt has.
  bool ReadOpening() {
    const Lookahead opening = Lookahead(text_).ThenSpaces().Then(options_.reasoning.begin);
    if (Waits(opening)) return false;
    if (opening.matched()) text_ = opening.rest();
    const bool reasons = opening.matched() || options_.start == ReplyStart::kReasoning;
    return Enter(reasons ? &MarkerReader::ReadReasoning : &MarkerReader::ReadContent);
  }

  bool ReadReasoning() {
    if (text_.empty()) return false;
    const Lookahead start(text_);
    const Lookahead end = start.Then(options_.reasoning.end);
    const Lookahead block = options_.tools && syntax_.block_ends_reasoning
                                ? start.Then(syntax_.block_begin).Then(syntax_.call_begin)
                                : start.Refused();
    if (Waits(end.Or(block))) return false;
    if (!end.Or(block).matched()) {
      const char starts[] = {call_starts_.front(), options_.reasoning.end.front()};
      reasoning_.Append(TakePlainText({starts, std::size(starts)}), output_->reasoning);
      return true;
    }
    if (end.matched()) text_ = end.rest();
    content_.FollowMarker();
    return Enter(&MarkerReader::ReadContent);
  }

  bool ReadContent() {
    if (text_.empty()) return false;
    const bool is_answer = options_.follows_grammar && content_.has_text();
    if (options_.tools && !is_answer &&
        call_starts_.find(text_.front()) != std::string_view::npos) {
      const Lookahead head = syntax_.lists_objects() ? ReadListHead() : ReadBlockHead();
      if (head.matched()) return true;
      if (Waits(head)) return false;
    }
    content_.Append(TakePlainText(call_starts_), output_->content);
    return true;
  }

  // Models leave out the block's marker at times.
  Lookahead ReadBlockHead() {
    const Lookahead start(text_);
    const Lookahead block = start.Then(syntax_.block_begin);
    return Waits(block) ? block : ReadHead(block.matched() ? block : start, block);
  }

  Lookahead ReadListHead() {
    const Lookahead start(text_);
    const Lookahead marker =
        start.ThenIfAny(syntax_.block_begin.usual).Or(start.ThenIfAny(syntax_.block_begin.other));
    if (Waits(marker)) return marker;
    // A grammar has the usual marker written, and may ask for an answer in JSON.
    const bool needs_marker = content_.has_text() || call_count() > 0 ||
                              (options_.follows_grammar && !syntax_.block_begin.usual.empty());
    if (!marker.matched() && needs_marker) return start.Refused();
    list_is_unmarked_ = !marker.matched();
    Lookahead first = (marker.matched() ? marker : start).ThenSpaces();
    if (!syntax_.list_begin.empty() && first.Then(syntax_.list_begin).matched()) {
      first = first.Then(syntax_.list_begin).ThenSpaces();
    }
    return first.matched() ? ReadHead(first, first) : first;
  }

  // Begins a call if one starts at `first`. Once its name is out it cannot be taken back, so that
  // waits for the start of the arguments. If `opened` has matched, an object of any form may
  // follow.
  Lookahead ReadHead(const Lookahead& first, const Lookahead& opened) {
    std::string_view name;
    const Lookahead named =
        MatchName(first.Then(syntax_.call_begin), name).Then(syntax_.name_end).ThenSpaces();
    const Lookahead arguments =
        named.Then(syntax_.has_json_arguments() ? "{" : syntax_.parameter.key_begin);
    // Prose about GLM's two tags would look like a call of whatever stands between them.
    const bool is_prose = named.matched() && syntax_.block_begin.usual.empty() && !Offers(name);
    const bool may_be_bare = !is_prose && !syntax_.call_is_object;
    const Lookahead head =
        arguments.Or(may_be_bare ? named.ThenIfAny(syntax_.call_end) : named.Refused());
    if (Waits(head)) return head;
    if (head.matched() && !MayCall(name)) return head.Refused();
    if (!head.matched() || name.empty()) {
      return syntax_.call_is_object ? BeginObject(opened) : head.Refused();
    }
    text_ = named.rest();
    BeginCall(name);
    if (arguments.matched()) {
      BeginArguments(name);
    } else {
      AddArguments("{}");
      Enter(&MarkerReader::ReadCallEnd);
    }
    return head;
  }

  Lookahead MatchName(const Lookahead& at, std::string_view& name) const {
    const Lookahead word =
        syntax_.numbers_calls
            ? at.ThenSpaces().ThenWord(name_stops_, name, kMaxCallIdBytes).ThenSpaces()
            : at.ThenWord(name_stops_, name);
    name = TrimSpaces(name);
    if (syntax_.numbers_calls) name = NameInCallId(name, syntax_.name_prefix);
    const Lookahead id = word.ThenIfAny(syntax_.id_begin);
    std::string_view ignored;
    return id.matched() || Waits(id) ? id.ThenWord(name_stops_, ignored) : word;
  }

  bool Offers(std::string_view name) const { return options_.tools->Has(name); }
  // Without a marker, only its name tells a call from an answer in JSON.
  bool MayCall(std::string_view name) const { return !list_is_unmarked_ || Offers(name); }

  void BeginArguments(std::string_view name) {
    if (syntax_.has_json_arguments()) {
      tool_ = name;
      json_ = {};
      gemma_ = {};
      Enter(&MarkerReader::ReadJsonArguments);
    } else {
      tagged_.emplace(syntax_, *options_.tools, name,
                      options_.follows_grammar || options_.tools->IsStrict(name));
      Enter(&MarkerReader::ReadTaggedArguments);
    }
  }

  bool ReadJsonArguments() {
    std::string json;
    if (syntax_.has_gemma_values) {
      gemma_.Read(text_, ended_, json_, json);
    } else {
      json_.Read(text_, json);
    }
    if (!EndsArguments(json_, json)) return false;
    return json_.complete() ? Enter(&MarkerReader::ReadAfterArguments) : EndArguments(false);
  }

  bool ReadTaggedArguments() {
    std::string json;
    const bool ends = tagged_->Read(text_, ended_, json);
    AddArguments(json);
    return ends && EndArguments(tagged_->complete());
  }

  bool EndArguments(bool whole) {
    if (whole && syntax_.has_json_arguments()) AddArguments("}");
    if (!whole) BreakCall();
    // What is left of a broken call may hold objects of its own.
    list_is_unmarked_ |= !whole && syntax_.lists_objects();
    return Enter(syntax_.lists_objects() ? &MarkerReader::ReadListEnd : &MarkerReader::ReadCallEnd);
  }

  bool ReadAfterArguments() {
    const Lookahead comma = Lookahead(text_).ThenSpaces().Then(",");
    if (Waits(comma)) return false;
    if (!syntax_.call_is_object || !comma.matched()) return Enter(&MarkerReader::ConfirmArguments);
    object_text_.clear();
    object_json_.clear();
    json_ = {};
    std::string_view members_so_far = R"({"arguments": {})";
    json_.Read(members_so_far, object_json_);
    return Enter(&MarkerReader::ReadOtherMembers);
  }

  // The call's object may have more members, such as an id, which carry nothing.
  bool ReadOtherMembers() {
    if (!TakeObjectText()) return false;
    const bool whole = json_.complete() && !HasStrayArgument(object_json_, *options_.tools, tool_);
    if (whole) return Enter(&MarkerReader::ConfirmArguments);
    content_.Append(object_text_, output_->content);
    return EndArguments(false);
  }

  // A quote that is not escaped, or a brace too many, closes the arguments early. More of them then
  // follow, in place of a marker or the reply's end.
  bool ConfirmArguments() {
    constexpr int kMostBraces = 3;
    Lookahead last(text_);
    // A brace ends the call's own object, so it shows nothing. Models add one or leave it out.
    for (int count = 0;
         syntax_.call_is_object && count < kMostBraces && last.ThenSpaces().Then("}").matched();
         ++count) {
      last = last.ThenSpaces().Then("}");
    }
    const Lookahead next = last.ThenSpaces();
    const std::string_view call_end = syntax_.call_is_object ? "" : syntax_.call_end;
    const bool lacks_own_block = syntax_.calls_share_block || syntax_.block_begin.usual.empty();
    Lookahead marker =
        next.ThenIfAny(call_end)
            .Or(next.ThenIfAny(call_end.substr(std::min(call_end.find('<'), call_end.size()))))
            .Or(next.ThenIfAny(syntax_.block_end))
            .Or(lacks_own_block ? next.Then(syntax_.call_begin) : next.Then(syntax_.block_begin));
    if (syntax_.lists_objects()) marker = marker.Or(AfterSeparator(next).Then("{"));
    // Where nothing closes a call, prose may follow it. A string in JSON has no line break.
    if (call_end.empty() && syntax_.block_end.usual.empty() && next.matched())
      marker = marker.Or(last.ThenExactly("\n"));
    return !Waits(marker) && EndArguments(marker.matched() || marker.ran_out());
  }

  Lookahead BeginObject(const Lookahead& block) {
    const Lookahead brace = block.Then("{");
    if (!brace.matched()) return brace;
    object_text_ = text_.substr(0, text_.size() - block.rest().size());
    object_json_.clear();
    text_ = block.rest();
    json_ = {};
    Enter(&MarkerReader::ReadObject);
    return brace;
  }

  // Returns true once the object can go no further.
  bool TakeObjectText() {
    const std::string_view before = text_;
    json_.Read(text_, object_json_);
    object_text_ += before.substr(0, before.size() - text_.size());
    return !json_.wants_more() || ended_;
  }

  bool ReadObject() {
    if (!TakeObjectText()) return false;
    const auto call = json_.complete() ? ReadCallObject(object_json_) : std::nullopt;
    if (!call || !MayCall(call->name) ||
        HasStrayArgument(object_json_, *options_.tools, call->name)) {
      content_.Append(object_text_, output_->content);
      return Enter(&MarkerReader::ReadContent);
    }
    BeginCall(call->name);
    AddArguments(std::string_view(call->arguments).substr(0, call->arguments.size() - 1));
    return Enter(&MarkerReader::ConfirmArguments);
  }

  // Closing markers carry nothing, so they may be missing, repeated or cut short.
  bool ReadCallEnd() {
    const Lookahead start = Lookahead(text_).ThenSpaces();
    const Lookahead call_end = start.ThenIfAny(syntax_.call_end);
    const Lookahead end = call_end.Or(start.ThenIfAny(syntax_.block_end));
    if (Waits(end)) return false;
    if (end.ran_out()) text_ = {};
    if (end.matched()) text_ = end.rest();
    return call_end.matched() || Enter(&MarkerReader::ReadContent);
  }

  static Lookahead AfterSeparator(const Lookahead& at) {
    const Lookahead separator = at.Then(",").Or(at.Then(";"));
    return separator.matched() ? separator.ThenSpaces() : at;
  }

  bool ReadListEnd() {
    const Lookahead start = Lookahead(text_).ThenSpaces();
    const Lookahead end = start.Then("}").Or(start.ThenIfAny(syntax_.block_end));
    const Lookahead next = AfterSeparator(start);
    if (Waits(end.Or(next.Then("{")))) return false;
    if (end.matched()) {
      text_ = end.rest();
      return true;
    }
    if (end.ran_out() || next.ran_out()) text_ = {};
    const Lookahead head = next.matched() && !text_.empty() ? ReadHead(next, next) : next.Refused();
    return head.matched() || (!Waits(head) && Enter(&MarkerReader::ReadContent));
  }

  const CallSyntax& syntax_;
  const std::string name_stops_;
  const std::string_view call_starts_;  // the characters with which a call may begin
  bool list_is_unmarked_ = false;
  State state_;
  std::string tool_;  // whose JSON arguments are being read
  JsonStream json_;
  GemmaTranslator gemma_;
  std::optional<TaggedArguments> tagged_;
  // A call that must be read whole: as it was written, and as strict JSON.
  std::string object_text_;
  std::string object_json_;
};

}  // namespace

std::unique_ptr<ReplyReader> MakeMarkerReader(const OutputParser::Options& options) {
  return std::make_unique<MarkerReader>(options);
}

}  // namespace conclave::text
