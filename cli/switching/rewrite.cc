#include "cli/switching/rewrite.h"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <set>
#include <utility>

#include <fmt/format.h>

#include "base/printable.h"
#include "base/status.h"
#include "cli/flags/json_members.h"
#include "cli/switching/combinations.h"
#include "cli/switching/config_file.h"

namespace conclave::cli {
namespace {

using Treatment = KnownFlag::Treatment;

// One use of a flag.
struct Given {
  std::string spelling;
  KnownFlag flag;
  std::vector<std::string> values;
};

bool LooksLikeFlag(const std::string& word) {
  return word.size() > 1 && word[0] == '-' &&
         std::isdigit(static_cast<unsigned char>(word[1])) == 0;
}

absl::StatusOr<Given> Identify(const FlagCatalog& catalog, std::string spelling) {
  ASSIGN_OR_RETURN(KnownFlag flag, catalog.Find(spelling));
  spelling.erase(std::min(spelling.find('.'), spelling.size()));
  std::ranges::replace(spelling, '_', '-');
  return Given{.spelling = Printable(spelling), .flag = std::move(flag)};
}

// Checks the number of values, and gives a switch "true" or "false".
absl::Status Normalize(Given& given) {
  const KnownFlag& flag = given.flag;
  if (flag.arity == Arity::kSwitch) {
    const std::optional<bool> on = given.values.empty() ? true : ParseBoolean(given.values[0]);
    if (!on || given.values.size() > 1) {
      return InvalidArgument("{} takes no value but true or false", given.spelling);
    }
    given.values = {*on != flag.negated ? "true" : "false"};
  } else if (given.values.empty()) {
    if (flag.row.names.empty() || flag.arity == Arity::kOne) {
      return InvalidArgument("{} needs a value", given.spelling);
    }
    given.values = {"true"};  // a peer's list, or a switch that a pattern covers
  }
  return absl::OkStatus();
}

// Reads the flag that `words` begins with, and drops it and its values.
absl::StatusOr<Given> TakeFlag(const FlagCatalog& catalog, std::span<const std::string>& words) {
  const std::string& word = words.front();
  words = words.subspan(1);
  const size_t end = word.find_first_of("= ");
  ASSIGN_OR_RETURN(Given given, Identify(catalog, word.substr(0, end)));
  if (end == std::string::npos) {
    // A flag that lacks its value must not swallow the next, which may be --api-key.
    const auto wants = [&](const std::string& next) {
      return given.flag.arity == Arity::kOne
                 ? given.values.empty() && !next.starts_with("--")
                 : given.flag.arity == Arity::kList && !LooksLikeFlag(next);
    };
    for (; !words.empty() && wants(words.front()); words = words.subspan(1)) {
      given.values.push_back(words.front());
    }
  } else if (word[end] == '=') {
    given.values = {word.substr(end + 1)};
  } else {
    return InvalidArgument("{} and its value must be two arguments, or be joined by =",
                           given.spelling);
  }
  RETURN_IF_ERROR(Normalize(given));
  return given;
}

absl::StatusOr<std::vector<Given>> ReadWords(const FlagCatalog& catalog,
                                             std::span<const std::string> words, bool takes_model) {
  std::vector<Given> flags;
  bool positional_model = false;
  for (bool flags_ended = false; !words.empty();) {
    if (!flags_ended && words.front() == "--") {
      flags_ended = true;
      words = words.subspan(1);
    } else if (!flags_ended && LooksLikeFlag(words.front())) {
      ASSIGN_OR_RETURN(flags.emplace_back(), TakeFlag(catalog, words));
    } else if (takes_model && !std::exchange(positional_model, true)) {
      ASSIGN_OR_RETURN(flags.emplace_back(), Identify(catalog, "--model"));
      flags.back().values = {words.front()};
      words = words.subspan(1);
    } else {
      return InvalidArgument("unexpected argument \"{}\"", Printable(words.front(), 60));
    }
  }
  const auto names_model = [](const Given& given) { return given.flag.name == "--model"; };
  if (positional_model && std::ranges::count_if(flags, names_model) > 1) {
    return InvalidArgument("the model is given twice: by a flag, and as an argument of its own");
  }
  return flags;
}

absl::Status AddEntry(const FlagCatalog& catalog, const ConfigEntry& entry,
                      std::vector<Given>& flags) {
  ASSIGN_OR_RETURN(Given given, Identify(catalog, entry.flag));
  if (given.flag.name == "--config") return InvalidArgument("one file cannot name another");
  given.values = entry.values;
  if (entry.list_as_json && given.flag.arity == Arity::kOne) given.values = {*entry.list_as_json};
  // Null leaves a flag at its default, but a key that a template failed to fill in must not leave
  // the server open.
  if (given.values.empty() && given.flag.name != "--api-key") return absl::OkStatus();
  RETURN_IF_ERROR(Normalize(given));
  flags.push_back(std::move(given));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Given>> ReadFiles(const FlagCatalog& catalog,
                                             const std::vector<Given>& command_line) {
  std::vector<Given> flags;
  for (const Given& given : command_line) {
    if (given.flag.name != "--config") continue;
    const std::string& path = given.values.front();
    ASSIGN_OR_RETURN(const std::vector<ConfigEntry> entries, ReadConfigFile(path));
    for (const ConfigEntry& entry : entries) {
      RETURN_IF_ERROR(WithContext(AddEntry(catalog, entry, flags),
                                  fmt::format("{}: line {}", Printable(path), entry.line)));
    }
  }
  return flags;
}

// Applies the flags of one source on top of those of earlier ones.
absl::Status Overlay(const std::vector<Given>& source, std::map<std::string, Given>& latest) {
  std::set<std::string> seen;
  for (Given given : source) {
    const std::string name = given.flag.name;
    const std::vector<std::string>& earlier = latest[name].values;
    const bool repeated = !seen.insert(name).second;
    if (!given.flag.key.empty() && given.flag.treatment == Treatment::kUsed) {
      const absl::StatusOr<std::string> object =
          WithKey(earlier.empty() ? "" : earlier.front(), given.flag.key, given.values.front());
      RETURN_IF_ERROR(WithContext(object.status(), given.spelling));
      given.values = {*object};
    } else if (repeated && given.flag.arity == Arity::kList && name != "--api-key") {
      // A key that was meant to be replaced must not stay valid. Other lists grow.
      given.values.insert(given.values.begin(), earlier.begin(), earlier.end());
    }
    latest[name] = std::move(given);
  }
  return absl::OkStatus();
}

// Keeps the flags that are used, and accounts for each of the others.
absl::StatusOr<Settings> Sift(const std::map<std::string, Given>& latest) {
  Settings settings;
  std::vector<std::string> refusals;
  for (const auto& [name, given] : latest) {
    const KnownFlag& flag = given.flag;
    const std::string& value = given.values.back();
    const bool turned_off = flag.treatment == Treatment::kRefused && flag.key.empty() &&
                            flag.arity != Arity::kOne && (value == "false" || value == "False");
    if (flag.treatment == Treatment::kIgnored) {
      settings.notices.push_back(
          fmt::format("{} has no effect: {}", given.spelling, flag.row.text));
    } else if (turned_off || flag.IsHarmless(value)) {
      settings.notices.push_back(fmt::format("{} has no effect with this value", given.spelling));
    } else if (flag.treatment == Treatment::kRefused) {
      refusals.push_back(fmt::format("{} is not supported: {}", given.spelling, flag.row.text));
    } else if (name != "--config") {
      settings.values[name] = given.values;
    }
  }
  if (!refusals.empty()) return InvalidArgument("{}", fmt::join(refusals, "\n"));
  return settings;
}

bool IsModelFolder(const std::filesystem::path& word) {
  std::error_code error;
  return std::filesystem::exists(word / "config.json", error);
}

const OwnFlag* FindOwn(const std::vector<OwnFlag>& own, std::string_view name) {
  const auto found =
      std::ranges::find_if(own, [&](const OwnFlag& flag) { return flag.names.front() == name; });
  return found == own.end() ? nullptr : &*found;
}

Rewritten Spell(const std::string& command, Settings settings, const std::vector<OwnFlag>& own) {
  Rewritten rewritten = {.arguments = {command},
                         .notices = std::move(settings.notices),
                         .layout_resets = std::move(settings.layout_resets)};
  for (const auto& [name, values] : settings.values) {
    if (name.starts_with('$')) {
      rewritten.variables[name.substr(1)] = values.back();
      continue;
    }
    const OwnFlag* const flag = FindOwn(own, name);
    CONCLAVE_CHECK(flag != nullptr);
    for (const std::string& value : values) {
      if (flag->arity == Arity::kSwitch) {
        rewritten.arguments.push_back(fmt::format("{}={}", name, value));
      } else {
        rewritten.arguments.insert(rewritten.arguments.end(), {name, value});
      }
    }
  }
  return rewritten;
}

}  // namespace

absl::StatusOr<Rewritten> RewriteArguments(const Invocation& invocation,
                                           const std::vector<OwnFlag>& own) {
  const FlagCatalog catalog(own, PeerTableOf(invocation.command));
  const bool serves = FindOwn(own, "--config") != nullptr;
  ASSIGN_OR_RETURN(const auto command_line, ReadWords(catalog, invocation.arguments, serves));
  ASSIGN_OR_RETURN(const auto files, ReadFiles(catalog, command_line));

  std::map<std::string, Given> latest;
  RETURN_IF_ERROR(Overlay(files, latest));
  RETURN_IF_ERROR(Overlay(command_line, latest));
  ASSIGN_OR_RETURN(Settings settings, Sift(latest));
  for (const std::vector<Given>* source : {&files, &command_line}) {
    for (const Given& given : *source) settings.spellings.insert(given.spelling);
  }
  if (serves) RETURN_IF_ERROR(ResolveCombinations(invocation, settings));
  return Spell(invocation.command, std::move(settings), own);
}

absl::StatusOr<Rewritten> RewriteModelArguments(const Invocation& invocation,
                                                const std::vector<OwnFlag>& own) {
  const FlagCatalog catalog(own, PeerTableOf(invocation.command));
  // What is left can be read strictly. A word behind an unknown flag is taken for its value, unless
  // it is a model's folder.
  std::vector<std::string> legible;
  for (std::span<const std::string> words = invocation.arguments; !words.empty();) {
    const std::span<const std::string> before = words;
    if (!LooksLikeFlag(words.front())) {
      words = words.subspan(1);
    } else if (!TakeFlag(catalog, words).ok()) {
      const bool has_value = before.front().find('=') != std::string::npos;
      while (!has_value && !words.empty() && !LooksLikeFlag(words.front()) &&
             !IsModelFolder(words.front()))
        words = words.subspan(1);
      continue;
    }
    legible.insert(legible.end(), before.begin(), before.end() - std::ssize(words));
  }
  ASSIGN_OR_RETURN(const auto command_line, ReadWords(catalog, legible, /*takes_model=*/true));

  std::map<std::string, Given> latest;
  RETURN_IF_ERROR(Overlay(ReadFiles(catalog, command_line).value_or(std::vector<Given>()), latest));
  RETURN_IF_ERROR(Overlay(command_line, latest));
  std::erase_if(latest, [](const auto& entry) {
    const std::string& name = entry.first;
    return name != "--model" && name != "--revision" && name != "--load-format" &&
           name != "--json" && !name.starts_with('$');
  });
  ASSIGN_OR_RETURN(Settings settings, Sift(latest));
  return Spell(invocation.command, std::move(settings), own);
}

}  // namespace conclave::cli
