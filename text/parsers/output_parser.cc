#include "text/parsers/output_parser.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "text/parsers/call_object.h"
#include "text/parsers/call_syntax.h"
#include "text/parsers/json_stream.h"
#include "text/parsers/lookahead.h"
#include "text/parsers/tagged_arguments.h"

namespace conclave::text {
namespace {

// Reasoning or content, less the white space that only sets it apart from a marker.
class Prose {
 public:
  // `holds_end` keeps white space back until text follows it.
  explicit Prose(bool holds_end) : holds_end_(holds_end) {}

  // Blank lines are dropped if no text has come yet. The first line keeps its indentation.
  void FollowMarker() { drops_blank_lines_ = !has_text_; }

  // Keeps white space back until the next text, in any case.
  void FollowCall() {
    FollowMarker();
    follows_call_ = true;
  }

  void Append(std::string_view text, std::string& output) {
    const size_t end = text.find_last_not_of(kSpaces) + 1;
    if (end > 0) {
      held_ += text.substr(0, end);
      if (std::exchange(drops_blank_lines_, false)) {
        held_.erase(0, held_.rfind('\n', held_.find_first_not_of(kSpaces)) + 1);
      }
      has_text_ = true;
      follows_call_ = false;
      Flush(output);
    }
    held_ += text.substr(end);
    if (!holds_end_ && !follows_call_) Flush(output);
  }

  bool has_text() const { return has_text_; }

  void Flush(std::string& output) {
    if (drops_blank_lines_) return;
    output += held_;
    held_.clear();
  }

 private:
  bool holds_end_;
  bool drops_blank_lines_ = false;
  bool has_text_ = false;
  bool follows_call_ = false;
  std::string held_;
};

}  // namespace

// Each state takes from the front of `text_`, and returns false when it needs more.
class OutputParser::Reader {
 public:
  explicit Reader(Options options)
      : options_(std::move(options)),
        syntax_(SyntaxOf(options_.dialect)),
        state_(options_.start == ReplyStart::kContent ? &Reader::ReadContent
                                                      : &Reader::ReadOpening),
        content_(/*holds_end=*/options_.tools && !options_.keeps_trailing_space) {
    reasoning_.FollowMarker();
    if (options_.follows_marker) content_.FollowMarker();
  }

  void Read(std::string_view text, bool ended, ParsedOutput& output) {
    text_ = undecided_ += text;
    ended_ = ended;
    output_ = &output;
    while ((this->*state_)()) {
    }
    undecided_.erase(0, undecided_.size() - text_.size());
    if (ended && calls_seen_ == 0) content_.Flush(output.content);
  }

  int call_count() const { return keeps_call() ? calls_seen_ : 1; }
  bool has_broken_call() const { return has_broken_call_; }
  bool in_reasoning() const {
    return state_ == &Reader::ReadReasoning ||
           (state_ == &Reader::ReadOpening && options_.start == ReplyStart::kReasoning);
  }

 private:
  using State = bool (Reader::*)();

  bool Enter(State state) {
    state_ = state;
    return true;
  }

  bool Waits(const Lookahead& match) const { return match.ran_out() && !ended_; }

  // Takes at least a byte, and stops where a marker could begin.
  std::string_view TakePlainText() {
    const std::string_view plain = text_.substr(0, text_.find('<', 1));
    text_.remove_prefix(plain.size());
    return plain;
  }

  // A model may open its reasoning even if the prompt has.
  bool ReadOpening() {
    const Lookahead opening = Lookahead(text_).ThenSpaces().Then(kReasoningBegin);
    if (Waits(opening)) return false;
    if (opening.matched()) text_ = opening.rest();
    const bool reasons = opening.matched() || options_.start == ReplyStart::kReasoning;
    return Enter(reasons ? &Reader::ReadReasoning : &Reader::ReadContent);
  }

  bool ReadReasoning() {
    if (text_.empty()) return false;
    const Lookahead start(text_);
    const Lookahead end = start.Then(kReasoningEnd);
    const Lookahead block = options_.tools && syntax_.block_ends_reasoning
                                ? start.Then(syntax_.block_begin).Then(syntax_.call_begin)
                                : start.Refused();
    if (Waits(end.Or(block))) return false;
    if (!end.Or(block).matched()) {
      reasoning_.Append(TakePlainText(), output_->reasoning);
      return true;
    }
    if (end.matched()) text_ = end.rest();
    content_.FollowMarker();
    return Enter(&Reader::ReadContent);
  }

  bool ReadContent() {
    if (text_.empty()) return false;
    const bool is_answer = options_.follows_grammar && content_.has_text();
    if (options_.tools && !is_answer && text_.front() == '<') {
      const Lookahead head = ReadHead();
      if (head.matched()) return true;
      if (Waits(head)) return false;
    }
    content_.Append(TakePlainText(), output_->content);
    return true;
  }

  // Begins a call if one starts here. Once its name is out it cannot be taken back, so that waits
  // for the start of the arguments. Models leave out the block's marker at times.
  Lookahead ReadHead() {
    const Lookahead start(text_);
    const Lookahead block = start.Then(syntax_.block_begin);
    if (Waits(block)) return block;
    std::string_view name;
    const Lookahead named = (block.matched() ? block : start)
                                .Then(syntax_.call_begin)
                                .ThenWord(kNameStops, name)
                                .Then(syntax_.name_end)
                                .ThenSpaces();
    name = TrimSpaces(name);
    const Lookahead arguments =
        named.Then(syntax_.has_json_arguments() ? "{" : syntax_.parameter.key_begin);
    // Prose about GLM's two tags would look like a call of whatever stands between them.
    const bool is_prose = named.matched() && syntax_.block_begin.usual.empty() && !Offers(name);
    const bool may_be_bare = !is_prose && !syntax_.call_is_object;
    const Lookahead head =
        arguments.Or(may_be_bare ? named.Then(syntax_.call_end) : named.Refused());
    if (Waits(head)) return head;
    if (!head.matched() || name.empty()) {
      return syntax_.call_is_object ? BeginObject(block) : head.Refused();
    }
    text_ = named.rest();
    BeginCall(name);
    if (arguments.matched()) {
      BeginArguments(name);
    } else {
      AddArguments("{}");
      Enter(&Reader::ReadCallEnd);
    }
    return head;
  }

  bool Offers(std::string_view name) const { return options_.tools->Has(name); }

  void BeginArguments(std::string_view name) {
    if (syntax_.has_json_arguments()) {
      tool_ = name;
      json_ = {};
      Enter(&Reader::ReadJsonArguments);
    } else {
      tagged_.emplace(syntax_, *options_.tools, name,
                      options_.follows_grammar || options_.tools->IsStrict(name));
      Enter(&Reader::ReadTaggedArguments);
    }
  }

  bool ReadJsonArguments() {
    std::string json;
    json_.Read(text_, json);
    const bool ends = ended_ || !json_.wants_more();
    if (ends) json_.End(json);
    // The last brace waits until what follows it shows that it was meant to be the last.
    if (json_.complete()) json.pop_back();
    AddArguments(json);
    if (!ends) return false;
    return json_.complete() ? Enter(&Reader::ReadAfterArguments) : EndArguments(false);
  }

  bool ReadTaggedArguments() {
    std::string json;
    const bool ends = tagged_->Read(text_, ended_, json);
    AddArguments(json);
    return ends && EndArguments(tagged_->complete());
  }

  bool EndArguments(bool whole) {
    if (whole && syntax_.has_json_arguments()) AddArguments("}");
    has_broken_call_ |= !whole && keeps_call();
    return Enter(&Reader::ReadCallEnd);
  }

  bool ReadAfterArguments() {
    const Lookahead comma = Lookahead(text_).ThenSpaces().Then(",");
    if (Waits(comma)) return false;
    if (!syntax_.call_is_object || !comma.matched()) return Enter(&Reader::ConfirmArguments);
    object_text_.clear();
    object_json_.clear();
    json_ = {};
    std::string_view members_so_far = R"({"arguments": {})";
    json_.Read(members_so_far, object_json_);
    return Enter(&Reader::ReadOtherMembers);
  }

  // The call's object may have more members, such as an id, which carry nothing.
  bool ReadOtherMembers() {
    if (!TakeObjectText()) return false;
    const bool whole = json_.complete() && !HasStrayArgument(object_json_, *options_.tools, tool_);
    if (whole) return Enter(&Reader::ConfirmArguments);
    content_.Append(object_text_, output_->content);
    return EndArguments(false);
  }

  // A quote that is not escaped, or a brace too many, closes the arguments early. More of them then
  // follow, in place of a marker or the reply's end.
  bool ConfirmArguments() {
    constexpr int kMostBraces = 3;
    Lookahead next = Lookahead(text_).ThenSpaces();
    // A brace ends the call's own object, so it shows nothing. Models add one or leave it out.
    for (int count = 0; syntax_.call_is_object && count < kMostBraces && next.Then("}").matched();
         ++count) {
      next = next.Then("}").ThenSpaces();
    }
    const std::string_view call_end = syntax_.call_is_object ? "" : syntax_.call_end;
    const Lookahead marker =
        next.ThenIfAny(call_end)
            .Or(next.ThenIfAny(call_end.substr(std::min(call_end.find('<'), call_end.size()))))
            .Or(next.Then(syntax_.block_end))
            .Or(syntax_.calls_share_block ? next.Then(syntax_.call_begin)
                                          : next.Then(syntax_.block_begin));
    return !Waits(marker) && EndArguments(marker.matched() || marker.ran_out());
  }

  Lookahead BeginObject(const Lookahead& block) {
    const Lookahead brace = block.Then("{");
    if (!brace.matched()) return brace;
    object_text_ = text_.substr(0, text_.size() - block.rest().size());
    object_json_.clear();
    text_ = block.rest();
    json_ = {};
    Enter(&Reader::ReadObject);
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
    if (!call || HasStrayArgument(object_json_, *options_.tools, call->name)) {
      content_.Append(object_text_, output_->content);
      return Enter(&Reader::ReadContent);
    }
    BeginCall(call->name);
    AddArguments(std::string_view(call->arguments).substr(0, call->arguments.size() - 1));
    return Enter(&Reader::ConfirmArguments);
  }

  // Closing markers carry nothing, so they may be missing, repeated or cut short.
  bool ReadCallEnd() {
    const Lookahead start = Lookahead(text_).ThenSpaces();
    const Lookahead call_end = start.Then(syntax_.call_end);
    const Lookahead end = call_end.Or(start.ThenIfAny(syntax_.block_end));
    if (Waits(end)) return false;
    if (end.ran_out()) text_ = {};
    if (end.matched()) text_ = end.rest();
    return call_end.matched() || Enter(&Reader::ReadContent);
  }

  bool keeps_call() const { return options_.parallel_calls || calls_seen_ <= 1; }

  void BeginCall(std::string_view name) {
    content_.FollowCall();
    ++calls_seen_;
    if (keeps_call()) output_->calls.push_back({calls_seen_ - 1, std::string(name)});
  }

  void AddArguments(std::string_view json) {
    if (json.empty() || !keeps_call()) return;
    std::vector<CallPiece>& calls = output_->calls;
    if (calls.empty() || calls.back().index != calls_seen_ - 1) calls.push_back({calls_seen_ - 1});
    calls.back().arguments += json;
  }

  const Options options_;
  const CallSyntax& syntax_;
  State state_;
  std::string undecided_;  // between reads, at most what a Lookahead can span

  // For the length of one read.
  std::string_view text_;
  bool ended_ = false;
  ParsedOutput* output_ = nullptr;

  Prose reasoning_{/*holds_end=*/true};
  Prose content_;
  std::string tool_;  // whose JSON arguments are being read
  JsonStream json_;
  std::optional<TaggedArguments> tagged_;
  // A call that must be read whole: as it was written, and as strict JSON.
  std::string object_text_;
  std::string object_json_;
  int calls_seen_ = 0;
  bool has_broken_call_ = false;
};

OutputParser::OutputParser(Options options)
    : reader_(std::make_unique<Reader>(std::move(options))) {}
OutputParser::OutputParser(OutputParser&&) noexcept = default;
OutputParser& OutputParser::operator=(OutputParser&&) noexcept = default;
OutputParser::~OutputParser() = default;

void OutputParser::Push(std::string_view text, ParsedOutput& output) {
  reader_->Read(text, /*ended=*/false, output);
}

void OutputParser::Finish(ParsedOutput& output) { reader_->Read({}, /*ended=*/true, output); }

int OutputParser::call_count() const { return reader_->call_count(); }

bool OutputParser::has_broken_call() const { return reader_->has_broken_call(); }

bool OutputParser::in_reasoning() const { return reader_->in_reasoning(); }

}  // namespace conclave::text
