#include "grammar/constraint.h"

#include <atomic>
#include <charconv>
#include <string_view>
#include <utility>

#include "base/mutex.h"
#include "base/printable.h"
#include "base/status.h"
#include "conclave/v1/inference.pb.h"
#include "grammar/child_process.h"
#include "grammar/conversion.h"
#include "grammar/recent_values.h"

namespace conclave::grammar {
namespace {

using ConstraintKind = v1::Constraint::KindCase;

constexpr const char* kSubcommand = "convert-constraints";
constexpr const char* kOrAlternative = " or its alternative";
constexpr ChildLimits kConversionLimits{kLongestConversion, size_t{1} << 30};
constexpr size_t kCachedBytes = 16 << 20;

std::atomic<bool> program_can_convert = false;

struct Shared {
  ChildLauncher launcher{kSubcommand, kConversionLimits};
  Mutex mutex;
  RecentValues<absl::StatusOr<std::string>> recent ABSL_GUARDED_BY(mutex){kCachedBytes};
};

// It is never destroyed, since other threads may outlive main.
Shared& TheShared() {
  static auto& shared = *new Shared;
  return shared;
}

std::string_view NameOf(ConstraintKind kind) {
  switch (kind) {
    case ConstraintKind::kRegex:
      return "the regular expression";
    case ConstraintKind::kChoice:
      return "the choice";
    case ConstraintKind::kGrammar:
      return "the grammar";
    case ConstraintKind::kStructuralTag:
      return "the structural tag";
    default:
      return "the JSON schema";
  }
}

absl::Status Naming(const v1::Constraint& constraint, const Surroundings& surroundings,
                    const absl::Status& error) {
  return WithContext(error, fmt::format("{}{} cannot be used", NameOf(constraint.kind_case()),
                                        surroundings.alternative.empty() ? "" : kOrAlternative));
}

absl::Status CheckSize(const v1::Constraint& constraint, const Surroundings& surroundings) {
  if (constraint.kind_case() == ConstraintKind::KIND_NOT_SET) {
    return InvalidArgument("the constraint is empty");
  }
  // The message's own tag and length take four bytes.
  if (constraint.ByteSizeLong() <= kMaxConstraintBytes + 4 &&
      surroundings.alternative.size() <= kMaxConstraintBytes) {
    return absl::OkStatus();
  }
  return InvalidArgument("{}{} is larger than {}", NameOf(constraint.kind_case()),
                         surroundings.alternative.empty() ? "" : kOrAlternative,
                         PrintableBytes(kMaxConstraintBytes));
}

// The cache's key, and the question for a child.
std::string Packed(const v1::Constraint& constraint, const Surroundings& surroundings) {
  const auto& [opening, alternative] = surroundings;
  return fmt::format("{} {}{} {}{}", opening.size(), opening, alternative.size(), alternative,
                     constraint.SerializeAsString());
}

absl::StatusOr<std::string> ConvertPacked(std::string_view packed) {
  Surroundings surroundings;
  for (std::string* part : {&surroundings.opening, &surroundings.alternative}) {
    size_t size = 0;
    const char* space = std::from_chars(packed.begin(), packed.end(), size).ptr;
    part->assign(space + 1, size);
    packed = {space + 1 + size, packed.end()};
  }
  v1::Constraint constraint;
  if (!constraint.ParseFromArray(packed.data(), static_cast<int>(packed.size()))) {
    return InvalidArgument("it is not UTF-8");
  }
  return Convert(constraint, surroundings);
}

}  // namespace

void ConvertConstraintsIfAsked(int argc, char** argv) {
  if (argc == 2 && std::string_view(argv[1]) == kSubcommand) ChildLauncher::Serve(ConvertPacked);
  program_can_convert = true;
}

void PrepareToConvertConstraints() {
  // If this fails, the first constraint tries again and is told why.
  if (program_can_convert) TheShared().launcher.Start().IgnoreError();
}

std::optional<absl::StatusOr<std::string>> KnownGrammarSource(const v1::Constraint& constraint,
                                                              const Surroundings& surroundings) {
  if (absl::Status refusal = CheckSize(constraint, surroundings); !refusal.ok()) return refusal;
  const std::string key = Packed(constraint, surroundings);
  const Lock lock(TheShared().mutex);
  return TheShared().recent.Find(key);
}

absl::StatusOr<std::string> GrammarSource(const v1::Constraint& constraint,
                                          const Surroundings& surroundings,
                                          const TieredQueue::MustYield& must_yield) {
  if (auto known = KnownGrammarSource(constraint, surroundings)) return *std::move(known);
  Shared& shared = TheShared();
  std::string packed = Packed(constraint, surroundings);
  absl::StatusOr<std::string> source =
      program_can_convert ? shared.launcher.Ask(packed, must_yield) : ConvertPacked(packed);
  if (absl::IsDeadlineExceeded(source.status())) {
    source = InvalidArgument("it is too complex, and took over {} s", kLongestConversion.count());
  }
  const bool is_final = source.ok() || absl::IsInvalidArgument(source.status());
  if (absl::IsAborted(source.status())) {
    source = InvalidArgument("it is too complex to convert within {} s and {}",
                             kLongestConversion.count(),
                             PrintableBytes(kConversionLimits.added_memory_bytes));
  }
  if (!source.ok()) source = Naming(constraint, surroundings, source.status());
  if (!is_final) return source;
  const Lock lock(shared.mutex);
  shared.recent.Add(std::move(packed), source,
                    source.ok() ? source->size() : Message(source.status()).size());
  return source;
}

}  // namespace conclave::grammar
