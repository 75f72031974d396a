#include "text/parsers/harmony_reader.h"

#include <initializer_list>
#include <string>
#include <utility>

#include "text/parsers/call_syntax.h"
#include "text/parsers/harmony.h"
#include "text/parsers/json_stream.h"

namespace conclave::text {
namespace {

constexpr std::string_view kRecipient = "to=";
constexpr size_t kMaxHeaderBytes = 2 * Lookahead::kMaxWordBytes;

Lookahead ThenAnyOf(const Lookahead& at, std::initializer_list<std::string_view> texts) {
  Lookahead best = at.matched() ? at.Refused() : at;
  for (const std::string_view text : texts) best = best.Or(at.ThenExactly(text));
  return best;
}

Lookahead ThenMessageEnd(const Lookahead& at) {
  return ThenAnyOf(at, {harmony::kEnd, harmony::kReturn, harmony::kCall});
}

// A message that has lost its end stops at the next one's header.
Lookahead ThenAfterMessage(const Lookahead& at) {
  return ThenMessageEnd(at).Or(ThenAnyOf(at, {harmony::kStart, harmony::kChannel}));
}

// Matches up to the text of a header that has its closing marker.
Lookahead MatchWholeHeader(std::string_view text) {
  for (size_t at = 0; at <= kMaxHeaderBytes; ++at) {
    const Lookahead here(text.substr(at));
    const Lookahead body = here.ThenExactly(harmony::kMessage);
    if (body.matched() || body.ran_out()) return body;
    const Lookahead text_or_end = ThenAnyOf(here, {"\n", "{"}).Or(ThenMessageEnd(here));
    if (text_or_end.matched() || (at > 0 && here.ThenExactly(harmony::kStart).matched())) break;
  }
  return Lookahead(text).Refused();
}

// Without that marker, the header is all that could be part of one.
size_t SizeOfOpenHeader(std::string_view text) {
  std::string_view rest = text = text.substr(0, kMaxHeaderBytes);
  for (bool has_channel = false;;) {
    const Lookahead at = Lookahead(rest).ThenSpaces();
    std::string_view word;
    const Lookahead channel = at.Then(harmony::kChannel);
    const Lookahead name = has_channel ? ThenAnyOf(at, {harmony::kAnalysis, "commentary", "final"})
                                       : at.ThenExactly("assistant");
    const Lookahead recipient = at.ThenExactly(kRecipient).ThenWord(" <{\n", word);
    const Lookahead type = ThenAnyOf(at, {"json", "JSON"});
    const Lookahead part = channel.Or(name)
                               .Or(recipient)
                               .Or(ThenAnyOf(at, {harmony::kStart, harmony::kConstrain}))
                               .Or(type.ThenSpaces().Then("{").matched() ? type : type.Refused());
    // A reply that is cut off inside a header has no more text.
    if (part.ran_out() && text.size() < kMaxHeaderBytes) return text.size();
    if (!part.matched()) return text.size() - (at.matched() ? at.rest() : rest).size();
    has_channel = channel.matched();
    rest = part.rest();
  }
}

class HarmonyReader final : public ReplyReader {
 public:
  explicit HarmonyReader(const OutputParser::Options& options)
      : ReplyReader(options, /*holds_end_of_content=*/false),
        state_(options.start == ReplyStart::kUndecided ? &HarmonyReader::ReadHeader
                                                       : &HarmonyReader::ReadText),
        is_analysis_(options.start == ReplyStart::kReasoning) {}

  bool in_reasoning() const override { return state_ == &HarmonyReader::ReadText && is_analysis_; }

 private:
  using State = bool (HarmonyReader::*)();

  bool Step() override { return (this->*state_)(); }

  bool Enter(State state) {
    state_ = state;
    return true;
  }

  bool ReadHeader() {
    if (text_.empty()) return false;
    const Lookahead start = Lookahead(text_).ThenSpaces();
    const Lookahead end = ThenMessageEnd(start);
    const Lookahead opening =
        ThenAnyOf(start, {harmony::kStart, harmony::kChannel, harmony::kConstrain,
                          harmony::kMessage, kRecipient, "assistant<|", "assistant to="});
    if (Waits(end.Or(opening))) return false;
    if (end.matched()) {
      text_ = end.rest();
      return true;
    }
    std::string_view header;
    if (opening.matched()) {
      const Lookahead whole = MatchWholeHeader(start.rest());
      if (Waits(whole) || (!whole.matched() && !CanJudgeOpenHeader())) return false;
      header = text_.substr(
          0, whole.matched() ? text_.size() - whole.rest().size() : SizeOfOpenHeader(text_));
      text_.remove_prefix(header.size());
    }
    return BeginMessage(header);
  }

  // Only a malformed header waits this long.
  bool CanJudgeOpenHeader() const { return ended_ || text_.size() >= kMaxHeaderBytes; }

  bool BeginMessage(std::string_view header) {
    std::string others(header);
    recipient_.clear();
    if (const size_t at = header.find(kRecipient); at != std::string_view::npos) {
      const std::string_view rest = header.substr(at + kRecipient.size());
      const std::string_view address = rest.substr(0, rest.find('<'));
      recipient_ = NameIn(address);
      others.erase(at, kRecipient.size() + address.size());
    }
    is_analysis_ = others.find(harmony::kAnalysis) != std::string::npos;
    opens_message_ = true;
    return Enter(options_.tools && !recipient_.empty() ? &HarmonyReader::ReadCallStart
                                                       : &HarmonyReader::ReadText);
  }

  // The text's type may follow the name, which may have spaces of its own.
  std::string_view NameIn(std::string_view address) const {
    const std::string_view prefix = SyntaxOf(CallDialect::kHarmony).name_prefix;
    address = TrimSpaces(address);
    if (address.starts_with(prefix)) address.remove_prefix(prefix.size());
    for (const std::string_view name : {address, address.substr(0, address.rfind(' '))}) {
      if (options_.tools && options_.tools->Has(name)) return name;
    }
    const std::string_view name = address.substr(0, address.find(' '));
    return name == "assistant" || name == "user" ? "" : name;
  }

  bool ReadText() {
    if (text_.empty()) return false;
    // A JSON answer runs to the reply's end, and its strings may spell markers.
    const bool is_answer = options_.follows_grammar && !is_analysis_ && content_.has_text();
    const Lookahead start = is_answer ? Lookahead(text_).Refused() : Lookahead(text_);
    const Lookahead after = ThenAfterMessage(start);
    const Lookahead stray = ThenAnyOf(start, {harmony::kMessage, harmony::kConstrain});
    if (Waits(after.Or(stray))) return false;
    if (after.matched()) return Enter(&HarmonyReader::ReadHeader);
    if (stray.matched()) {
      text_ = stray.rest();
      return true;
    }
    Prose& prose = is_analysis_ ? reasoning_ : content_;
    std::string& output = is_analysis_ ? output_->reasoning : output_->content;
    if (std::exchange(opens_message_, false) && prose.has_text()) prose.Append("\n", output);
    prose.Append(TakePlainText(), output);
    return true;
  }

  bool ReadCallStart() {
    const Lookahead start = Lookahead(text_).ThenSpaces();
    const Lookahead brace = start.Then("{");
    const Lookahead after = ThenAfterMessage(start);
    if (Waits(brace.Or(after))) return false;
    if (brace.matched()) {
      text_ = start.rest();
      BeginCall(recipient_);
      json_ = {};
      return Enter(&HarmonyReader::ReadArguments);
    }
    if (!after.matched() && !start.ran_out()) return Enter(&HarmonyReader::ReadText);
    // An empty message may have been cut off, so it is a whole call only if it can lack nothing.
    if (options_.tools->Has(recipient_)) {
      BeginCall(recipient_);
      AddArguments("{");
      return EndArguments(options_.tools->ParameterNames(recipient_).empty());
    }
    return Enter(&HarmonyReader::ReadText);
  }

  bool ReadArguments() {
    std::string json;
    json_.Read(text_, json);
    if (!EndsArguments(json_, json)) return false;
    return json_.complete() ? Enter(&HarmonyReader::ConfirmArguments) : EndArguments(false);
  }

  // More text after the last brace shows that the arguments closed too early.
  bool ConfirmArguments() {
    const Lookahead after = ThenAfterMessage(Lookahead(text_).ThenSpaces());
    return !Waits(after) && EndArguments(after.matched() || after.ran_out());
  }

  bool EndArguments(bool whole) {
    if (whole) {
      AddArguments("}");
    } else {
      BreakCall();
    }
    is_analysis_ = opens_message_ = false;
    return Enter(&HarmonyReader::ReadText);
  }

  State state_;
  bool is_analysis_;
  bool opens_message_ = false;  // no text has come since the header
  std::string recipient_;
  JsonStream json_;
};

}  // namespace

std::unique_ptr<ReplyReader> MakeHarmonyReader(const OutputParser::Options& options) {
  return std::make_unique<HarmonyReader>(options);
}

}  // namespace conclave::text
