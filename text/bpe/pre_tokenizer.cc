#include "text/bpe/pre_tokenizer.h"

#include <utility>

#include "base/status.h"
#include "text/bpe/byte_alphabet.h"
#include "text/bpe/pattern.h"

namespace conclave::text::bpe {
namespace {

using Stage = PreTokenizer::Stage;

constexpr std::string_view kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// What becomes of the delimiters.
enum class Behavior : uint8_t {
  kRemoved,
  kIsolated,
  kMergedWithPrevious,
  kMergedWithNext,
  kContiguous
};

absl::StatusOr<Behavior> ReadBehavior(const Setting& setting) {
  ASSIGN_OR_RETURN(const std::string name, setting.String("Isolated"));
  if (name == "Removed") return Behavior::kRemoved;
  if (name == "Isolated") return Behavior::kIsolated;
  if (name == "MergedWithPrevious") return Behavior::kMergedWithPrevious;
  if (name == "MergedWithNext") return Behavior::kMergedWithNext;
  if (name == "Contiguous") return Behavior::kContiguous;
  return setting.Unsupported();
}

// Whether two neighbouring spans are one piece, given which of them are delimiters.
bool Joins(Behavior behavior, bool left, bool right) {
  return (behavior == Behavior::kMergedWithPrevious && !left && right) ||
         (behavior == Behavior::kMergedWithNext && left && !right) ||
         (behavior == Behavior::kContiguous && left == right);
}

struct Splitter {
  Pattern pattern;
  Behavior behavior = Behavior::kIsolated;
  bool invert = false;

  absl::Status operator()(Piece piece, PieceSink emit) const {
    std::string_view pending = piece.text.substr(0, 0);
    bool after_delimiter = false;
    RETURN_IF_ERROR(pattern.Partition(piece.text, [&](std::string_view span, bool is_match) {
      const bool is_delimiter = is_match != invert;
      if (Joins(behavior, std::exchange(after_delimiter, is_delimiter), is_delimiter)) {
        pending = {pending.data(), pending.size() + span.size()};
        return absl::OkStatus();
      }
      if (is_delimiter && behavior == Behavior::kRemoved) span = {};
      return emit(piece.Narrowed(std::exchange(pending, span)));
    }));
    return emit(piece.Narrowed(pending));
  }
};

absl::StatusOr<Stage> SplitBy(std::string_view expression, Behavior behavior, bool invert = false) {
  ASSIGN_OR_RETURN(const Pattern pattern, Pattern::Regex(expression));
  return Splitter{pattern, behavior, invert};
}

absl::StatusOr<Stage> ReadSplit(const Setting& setting) {
  ASSIGN_OR_RETURN(const Pattern pattern, Pattern::Read(setting["pattern"]));
  ASSIGN_OR_RETURN(const Behavior behavior, ReadBehavior(setting["behavior"]));
  ASSIGN_OR_RETURN(const bool invert, setting["invert"].Flag(false));
  return Splitter{pattern, behavior, invert};
}

absl::StatusOr<Stage> ReadByteLevel(const Setting& setting) {
  ASSIGN_OR_RETURN(const bool add_prefix_space, setting["add_prefix_space"].Flag(true));
  ASSIGN_OR_RETURN(const bool use_regex, setting["use_regex"].Flag(true));
  ASSIGN_OR_RETURN(const Pattern words, Pattern::Regex(kGpt2Words));
  return [=, split = Splitter{words}](Piece piece, PieceSink emit) {
    std::string spaced;
    if (add_prefix_space && !piece.text.starts_with(' ')) {
      spaced = " " + std::string(piece.text);
      piece.text = spaced;
    }
    const auto spell = [&](Piece word) { return emit({SpellBytes(word.text), word.starts_input}); };
    return use_regex ? split(piece, spell) : spell(piece);
  };
}

std::string MarkSpaces(const Metaspace& metaspace, Piece piece) {
  const bool prepends = metaspace.prepend == Metaspace::Prepend::kAlways ||
                        (metaspace.prepend == Metaspace::Prepend::kFirst && piece.starts_input);
  std::string marked;
  for (const char byte : piece.text) {
    marked += byte == ' ' ? metaspace.replacement : std::string_view(&byte, 1);
  }
  if (prepends && !marked.starts_with(metaspace.replacement)) {
    marked.insert(0, metaspace.replacement);
  }
  return marked;
}

absl::StatusOr<Stage> ReadMetaspace(const Setting& setting) {
  ASSIGN_OR_RETURN(const Metaspace metaspace, Metaspace::Read(setting));
  ASSIGN_OR_RETURN(const bool splits, setting["split"].Flag(true));
  ASSIGN_OR_RETURN(const Pattern mark, Pattern::Literal(metaspace.replacement));
  return [=, split = Splitter{mark, Behavior::kMergedWithNext}](Piece piece, PieceSink emit) {
    const std::string marked = MarkSpaces(metaspace, piece);
    piece.text = marked;
    return splits ? split(piece, emit) : emit(piece);
  };
}

absl::StatusOr<Stage> ReadStage(const Setting& setting) {
  ASSIGN_OR_RETURN(const std::string type, setting["type"].String());
  if (type == "ByteLevel") return ReadByteLevel(setting);
  if (type == "Metaspace") return ReadMetaspace(setting);
  if (type == "Split") return ReadSplit(setting);
  if (type == "Digits") {
    ASSIGN_OR_RETURN(const bool individual, setting["individual_digits"].Flag(false));
    return SplitBy(R"(\p{N})", individual ? Behavior::kIsolated : Behavior::kContiguous);
  }
  if (type == "Punctuation") {
    ASSIGN_OR_RETURN(const Behavior behavior, ReadBehavior(setting["behavior"]));
    return SplitBy(R"([\p{P}$+<=>^`|~])", behavior);
  }
  if (type == "Whitespace") {
    return SplitBy(R"([\w\u200C\u200D]+|[^\w\u200C\u200D\s]+)", Behavior::kRemoved, true);
  }
  if (type == "WhitespaceSplit") return SplitBy(R"(\s)", Behavior::kRemoved);
  return setting["type"].Unsupported();
}

}  // namespace

absl::StatusOr<Metaspace> Metaspace::Read(const Setting& setting) {
  ASSIGN_OR_RETURN(const std::string replacement, setting["replacement"].String());
  if (replacement.size() > sizeof(char32_t)) return setting["replacement"].Unsupported();
  // Older files have only the flag.
  ASSIGN_OR_RETURN(const bool add_prefix_space, setting["add_prefix_space"].Flag(true));
  ASSIGN_OR_RETURN(const std::string scheme, setting["prepend_scheme"].String("always"));
  if (scheme == "never" || !add_prefix_space) return Metaspace{replacement, Prepend::kNever};
  if (scheme == "always") return Metaspace{replacement, Prepend::kAlways};
  if (scheme == "first") return Metaspace{replacement, Prepend::kFirst};
  return setting["prepend_scheme"].Unsupported();
}

absl::StatusOr<PreTokenizer> PreTokenizer::Read(const Setting& setting) {
  ASSIGN_OR_RETURN(const std::vector<Setting> stages, setting.Stages("pretokenizers"));
  PreTokenizer pre_tokenizer;
  int respellings = 0;
  for (const Setting& stage : stages) {
    // Each of these can multiply the text's length.
    ASSIGN_OR_RETURN(const std::string type, stage["type"].String());
    if ((type == "ByteLevel" || type == "Metaspace") && ++respellings > 2) {
      return WithContext(stage["type"].Unsupported(), "after two ByteLevel or Metaspace stages");
    }
    ASSIGN_OR_RETURN(pre_tokenizer.stages_.emplace_back(), ReadStage(stage));
  }
  return pre_tokenizer;
}

absl::Status PreTokenizer::Run(size_t stage, Piece piece, PieceSink take_word) const {
  if (piece.text.empty()) return absl::OkStatus();
  if (stage == stages_.size()) return take_word(piece);
  return stages_[stage](piece, [&](Piece part) { return Run(stage + 1, part, take_word); });
}

}  // namespace conclave::text::bpe
