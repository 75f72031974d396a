#include "text/bpe/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <optional>

#include "base/printable.h"
#include "base/status.h"
#include "base/unicode.h"
#include "text/bpe/growth.h"
#include "text/bpe/regex_dialect.h"

namespace conclave::text::bpe {
namespace {

template <auto kFree>
struct Deleter {
  void operator()(auto* pointer) const { kFree(pointer); }
};

std::string ErrorText(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

struct Match {
  size_t start;
  size_t end;
};

// One thread's working memory for searches. It keeps nothing from one search to the next.
class Searcher {
 public:
  absl::StatusOr<std::optional<Match>> Find(const pcre2_code* code, std::string_view text,
                                            size_t offset) {
    const size_t effort = std::min<size_t>(kBaseEffort + (kEffortPerByte * text.size()), INT32_MAX);
    pcre2_set_match_limit(context_.get(), static_cast<uint32_t>(effort));
    const auto search = [&] {
      return pcre2_match(code, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), offset,
                         PCRE2_NO_UTF_CHECK, data_.get(), context_.get());
    };
    int result = search();
    if (result == PCRE2_ERROR_JIT_STACKLIMIT) {
      // A repeated group takes stack for each repetition. Pages are committed only when touched.
      const std::unique_ptr<pcre2_jit_stack, Deleter<pcre2_jit_stack_free>> stack(
          pcre2_jit_stack_create(size_t{1} << 16, effort, nullptr));
      pcre2_jit_stack_assign(context_.get(), nullptr, stack.get());
      result = search();
      pcre2_jit_stack_assign(context_.get(), nullptr, nullptr);
    }
    if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
    if (result < 0) {
      return InvalidArgument("the tokenizer's pattern gave up on this text: {}", ErrorText(result));
    }
    const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(data_.get());
    return Match{bounds[0], bounds[1]};
  }

 private:
  // Bounds both the backtracking steps and the bytes of stack.
  static constexpr size_t kBaseEffort = 10'000'000;
  static constexpr size_t kEffortPerByte = 128;

  std::unique_ptr<pcre2_match_data, Deleter<pcre2_match_data_free>> data_{
      pcre2_match_data_create(1, nullptr)};
  std::unique_ptr<pcre2_match_context, Deleter<pcre2_match_context_free>> context_{
      pcre2_match_context_create(nullptr)};
};

}  // namespace

absl::StatusOr<Pattern> Pattern::Compile(std::string_view expression, uint32_t options) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code =
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.data()), expression.size(),
                    options | PCRE2_UTF, &error, &offset, nullptr);
  if (code == nullptr) return InvalidArgument("{}", ErrorText(error));
  // Where executable memory is forbidden this fails, and PCRE2 interprets the pattern instead.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  return Pattern(Code(code, pcre2_code_free));
}

absl::StatusOr<Pattern> Pattern::Literal(std::string_view text) {
  return Compile(text, PCRE2_LITERAL);
}

absl::StatusOr<Pattern> Pattern::Regex(std::string_view expression) {
  const auto is_script = [](std::string_view name) {
    return Compile(fmt::format("\\p{{sc:{}}}", name), 0).ok();
  };
  ASSIGN_OR_RETURN(const std::string translated, TranslateToPcre2(expression, is_script));
  return Compile(translated, PCRE2_UCP | PCRE2_MULTILINE);
}

absl::StatusOr<Pattern> Pattern::Read(const Setting& setting) {
  const bool is_literal = setting["Regex"].is_null();
  ASSIGN_OR_RETURN(const std::string text, setting[is_literal ? "String" : "Regex"].String());
  absl::StatusOr<Pattern> pattern = is_literal ? Literal(text) : Regex(text);
  if (pattern.ok()) return pattern;
  return WithContext(pattern.status(), fmt::format("{} '{}'", setting.path(), Printable(text, 60)));
}

absl::Status Pattern::Partition(std::string_view text, Visitor visit) const {
  thread_local Searcher searcher;
  if (text.empty()) return absl::OkStatus();
  size_t visited = 0;
  bool matched_before = false;
  for (size_t offset = 0; offset <= text.size();) {
    ASSIGN_OR_RETURN(const std::optional<Match> match, searcher.Find(code_.get(), text, offset));
    if (!match) break;
    if (matched_before && match->end == visited) {
      // An empty match that touches the previous one does not count.
      if (offset == text.size()) break;
      NextCharacter(text, offset);
      continue;
    }
    if (match->start > visited) {
      RETURN_IF_ERROR(visit(text.substr(visited, match->start - visited), false));
    }
    RETURN_IF_ERROR(visit(text.substr(match->start, match->end - match->start), true));
    offset = visited = match->end;
    matched_before = true;
  }
  return visited < text.size() ? visit(text.substr(visited), false) : absl::OkStatus();
}

absl::StatusOr<std::string> Pattern::Replace(std::string_view text,
                                             std::string_view replacement) const {
  std::string replaced;
  RETURN_IF_ERROR(Partition(text, [&](std::string_view span, bool is_match) {
    replaced += is_match ? replacement : span;
    return CheckGrowth(text.size(), replaced.size());
  }));
  return replaced;
}

}  // namespace conclave::text::bpe
