#include "checkpoint/labels/exclusions.h"

#include <absl/strings/str_replace.h>
#include <fmt/core.h>
#include <re2/re2.h>

namespace conclave::checkpoint {
namespace {

// A name in a config is the one that the writer had in memory, whose prefix may not be the file's.
std::string_view WithoutPrefix(std::string_view name) {
  while (name.starts_with("model.") || name.starts_with("language_model.")) {
    name.remove_prefix(name.find('.') + 1);
  }
  return name;
}

std::unique_ptr<re2::RE2> Compile(std::span<const std::string> entries, bool whole_words) {
  constexpr std::string_view kNothing = R"([^\s\S])";
  std::string patterns(kNothing);
  std::string names(kNothing);
  for (const std::string& entry : entries) {
    if (entry.starts_with("re:")) {
      patterns += fmt::format("|(?:{})", entry.substr(3));
    } else if (const std::string name(WithoutPrefix(entry)); !name.empty()) {
      names += "|" + absl::StrReplaceAll(re2::RE2::QuoteMeta(name), {{R"(\*)", ".*"}});
    }
  }
  re2::RE2::Options options(re2::RE2::Quiet);
  options.set_max_mem(32 << 20);
  return std::make_unique<re2::RE2>(
      whole_words ? fmt::format(R"(^(?:{})|(?:^|\.)(?:{})(?:\.|$))", patterns, names)
                  : fmt::format("^(?:{})|{}", patterns, names),
      options);
}

bool Matches(const re2::RE2& pattern, std::string_view module) {
  return re2::RE2::PartialMatch({module.data(), module.size()}, pattern);
}

}  // namespace

Exclusions::Exclusions(std::span<const std::string> entries)
    : strict_(Compile(entries, true)), loose_(Compile(entries, false)) {}

Exclusions::~Exclusions() = default;

bool Exclusions::Cover(std::string_view module) const {
  return strict_->ok() && Matches(*strict_, module);
}

bool Exclusions::MayCover(std::string_view module) const {
  return !loose_->ok() || Matches(*loose_, module);
}

}  // namespace conclave::checkpoint
