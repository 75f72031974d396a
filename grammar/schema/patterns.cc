#include "grammar/schema/patterns.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "grammar/schema/pattern_syntax.h"
#include "grammar/xgrammar/xgrammar_hooks.h"

namespace conclave::grammar {
namespace {

using Kind = PatternNode::Kind;

// A nondeterministic automaton. It is built from the end, so that a lookahead can be intersected
// with all that follows it.
class Search {
 public:
  explicit Search(std::string_view pattern) : pattern_(pattern) {
    Add({.edges = {{0, kLastCharacter, kMatched}}});
  }

  Automaton Texts() {
    const int match = Build(ParsePattern(pattern_), kMatched);
    const int start = Add({.jumps = {match}});
    places_[start].edges = {{0, kLastCharacter, start}};
    return Determinize(start, /*at_start=*/true);
  }

 private:
  // Where in the text a place can be passed.
  enum class Guard : uint8_t { kAnywhere, kAtStart, kPastStart, kAtEnd };

  struct Place {
    Guard guard = Guard::kAnywhere;
    std::vector<int> jumps;  // that take no character
    std::vector<Automaton::Edge> edges;
    // The same place in the optional rounds of one repeat is of one family. The last to be built
    // has the most rounds left, so a search that is there has no need of the others.
    std::vector<int> families;
  };

  // Any text may follow.
  static constexpr int kMatched = 0;
  static constexpr size_t kMaxPlaces = 100'000;

  int Add(Place place) {
    if (places_.size() == kMaxPlaces) RefusePattern(pattern_, "too many repeats");
    places_.push_back(std::move(place));
    return static_cast<int>(places_.size()) - 1;
  }

  // Returns the place from which a text matches `node`, and then goes on from `next`.
  int Build(const PatternNode& node, int next) {
    OnXGrammarProgress();
    Place place;
    switch (node.kind) {
      case Kind::kCharacter:
        for (const auto& [first, last] : node.characters)
          place.edges.push_back({first, last, next});
        return Add(std::move(place));
      case Kind::kSequence:
        for (const PatternNode& part : std::views::reverse(node.parts)) next = Build(part, next);
        return next;
      case Kind::kChoice:
        for (const PatternNode& part : node.parts) place.jumps.push_back(Build(part, next));
        return Add(std::move(place));
      case Kind::kRepeat:
        return BuildRepeat(node, next);
      case Kind::kStart:
        return Add({Guard::kAtStart, {next}});
      case Kind::kEnd:
        return Add({Guard::kAtEnd, {next}});
      default:
        return BuildLookahead(node, next);
    }
  }

  int BuildRepeat(const PatternNode& node, int next) {
    int start = next;
    if (node.max == kUnbounded) {
      start = Add({});
      ++open_loops_;
      const int body = Build(node.parts[0], start);
      --open_loops_;
      places_[start].jumps = {body, next};
    } else {
      start = BuildOptionalRounds(node.parts[0], node.max - node.min, next);
    }
    for (int64_t count = 0; count < node.min; ++count) start = Build(node.parts[0], start);
    return start;
  }

  int BuildOptionalRounds(const PatternNode& body, int64_t rounds, int next) {
    const size_t first = places_.size();
    const int lookaheads = lookaheads_;
    int start = next;
    for (int64_t count = 0; count < rounds; ++count) {
      start = Add({.jumps = {Build(body, start), next}});
    }
    // A lookahead takes in all that follows it, so its rounds are not alike.
    if (rounds < 2 || lookaheads_ > lookaheads) return start;
    const auto size = static_cast<int>((places_.size() - first) / rounds);
    for (size_t index = first; index < places_.size(); ++index) {
      places_[index].families.push_back(families_ + static_cast<int>(index - first) % size);
    }
    families_ += size;
    return start;
  }

  int BuildLookahead(const PatternNode& node, int next) {
    ++lookaheads_;
    if (open_loops_ > 0) RefusePattern(pattern_, "a lookahead inside a repeat");
    const int ahead = Build(node.parts[0], kMatched);
    Place either;
    for (const Guard guard : {Guard::kAtStart, Guard::kPastStart}) {
      const Automaton rest = Determinize(next, guard == Guard::kAtStart);
      const Automaton seen = Determinize(ahead, guard == Guard::kAtStart);
      const Automaton texts =
          node.kind == Kind::kAhead ? Intersection(rest, seen) : Without(rest, seen);
      if (!texts.empty()) either.jumps.push_back(Add({guard, {Embed(texts)}}));
    }
    return Add(std::move(either));
  }

  int Embed(const Automaton& texts) {
    const int end = Add({Guard::kAtEnd, {kMatched}});
    for (const Automaton::State& state : texts.states) {
      Place place{.edges = state.edges};
      for (Automaton::Edge& edge : place.edges) edge.target += end + 1;
      if (state.accepts) place.jumps = {end};
      Add(std::move(place));
    }
    return end + 1;
  }

  std::set<int> Reach(std::vector<int> pending, bool at_start, bool at_end) const {
    const Guard closed = at_start ? Guard::kPastStart : Guard::kAtStart;
    std::set<int> reached;
    while (!pending.empty()) {
      OnXGrammarProgress();
      const int index = pending.back();
      pending.pop_back();
      const Place& place = places_[index];
      if (place.guard == closed || (place.guard == Guard::kAtEnd && !at_end)) continue;
      if (!reached.insert(index).second) continue;
      pending.insert(pending.end(), place.jumps.begin(), place.jumps.end());
    }
    return reached;
  }

  // Whether a text may end here, and then the places that can take a character.
  StateKey KeyOf(const std::vector<int>& places, bool at_start) const {
    const std::set<int> reached = Reach(places, at_start, /*at_end=*/false);
    if (reached.contains(kMatched)) return {1, kMatched};
    StateKey key = {Reach(places, at_start, /*at_end=*/true).contains(kMatched)};
    std::set<int> families;
    for (const int index : std::views::reverse(reached)) {
      const Place& place = places_[index];
      bool is_needed = !place.edges.empty();
      for (const int family : place.families) is_needed &= families.insert(family).second;
      if (is_needed) key.push_back(index);
    }
    return key;
  }

  Automaton Determinize(int start, bool at_start) const {
    return Explore(KeyOf({start}, at_start), [&](const StateKey& key, const StateIndex& target) {
      std::vector<Automaton::Edge> edges;
      for (size_t index = 1; index < key.size(); ++index) {
        edges.insert(edges.end(), places_[key[index]].edges.begin(),
                     places_[key[index]].edges.end());
      }
      Automaton::State state{key[0] != 0};
      const std::map<char32_t, std::vector<int>> spans = SpansOf(edges);
      for (auto span = spans.begin(); span != spans.end(); ++span) {
        if (span->second.empty()) continue;
        const int next = target(KeyOf(span->second, /*at_start=*/false));
        state.edges.push_back({span->first, std::next(span)->first - 1, next});
      }
      return state;
    });
  }

  // The targets of all characters from each key up to the next.
  static std::map<char32_t, std::vector<int>> SpansOf(const std::vector<Automaton::Edge>& edges) {
    std::map<char32_t, std::vector<int>> spans;
    for (const Automaton::Edge& edge : edges) spans.insert({{edge.first, {}}, {edge.last + 1, {}}});
    for (const Automaton::Edge& edge : edges) {
      for (auto span = spans.find(edge.first); span->first <= edge.last; ++span) {
        span->second.push_back(edge.target);
      }
    }
    return spans;
  }

  const std::string_view pattern_;
  std::vector<Place> places_;
  int open_loops_ = 0;
  int lookaheads_ = 0;
  int families_ = 0;
};

// XGrammar's own patterns for these allow 31 February and an address such as 01.2.3.4, have JSON's
// escapes built in, allow no scheme such as s3, or allow only relative references. It has
// none for the international formats.
std::optional<std::string> CorrectedPattern(std::string_view format) {
  constexpr std::string_view kDate =
      R"((?!0000)(\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30))"
      R"(|(0[13578]|1[02])-31)|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00))"
      R"(-02-29))";
  constexpr std::string_view kTime =
      R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
  constexpr std::string_view kByte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  constexpr std::string_view kWord = R"([\w!#$%&'*+/=?^`{|}~-]+)";
  constexpr std::string_view kLabel = R"([A-Za-z\d]([A-Za-z\d-]*[A-Za-z\d])?)";
  constexpr std::string_view kInUri = R"([\w.~!$&'()*+,;=-]|%[\dA-Fa-f]{2})";
  constexpr std::string_view kBeyondAscii = R"([\u00a1-\u1fff\u3001-\ud7ff])";
  if (format == "date") return std::string(kDate);
  if (format == "time") return std::string(kTime);
  if (format == "date-time") return fmt::format("{}T{}", kDate, kTime);
  if (format == "ipv4") return fmt::format(R"({0}(\.{0}){{3}})", kByte);
  if (format == "email") return fmt::format(R"({0}(\.{0})*@{1}(\.{1})+)", kWord, kLabel);
  if (format == "idn-email") {
    return fmt::format(R"({0}(\.{0})*@{1}(\.{1})+)", fmt::format("({}|{})+", kWord, kBeyondAscii),
                       fmt::format("({}|{})+", kLabel, kBeyondAscii));
  }
  if (format == "idn-hostname")
    return R"((?!(.*\.)?..--))" + *xgrammar::PatternOfFormat("hostname");
  if (format == "uri-reference") {
    return *CorrectedPattern("uri") + '|' + *xgrammar::PatternOfFormat(std::string(format));
  }
  if (format == "iri-reference")
    return *CorrectedPattern("iri") + '|' + *CorrectedPattern("uri-reference");
  if (format != "uri" && format != "iri") return std::nullopt;
  return fmt::format(
      R"([A-Za-z][A-Za-z\d+.-]*:(//(({0}|:)*@)?({0})*(:\d+)?(/({0}|[:@/])*)?|(?!//)({0}|[:@/])+))"
      R"((\?({0}|[:@/?])*)?(#({0}|[:@/?])*)?)",
      format == "uri" ? std::string(kInUri) : fmt::format("{}|{}", kInUri, kBeyondAscii));
}

}  // namespace

Automaton TextsMatching(std::string_view pattern) { return Search(pattern).Texts(); }

std::optional<Automaton> TextsOfFormat(std::string_view format) {
  std::optional<std::string> pattern = CorrectedPattern(format);
  if (!pattern) pattern = xgrammar::PatternOfFormat(std::string(format));
  if (!pattern) return std::nullopt;
  return TextsMatching("^(" + *pattern + ")$");
}

}  // namespace conclave::grammar
