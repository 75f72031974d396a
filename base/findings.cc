#include "base/findings.h"

#include <algorithm>

#include <absl/strings/cord.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "base/status.h"

namespace conclave {
namespace {

// A verdict carries its lines as payloads, under these keys.
constexpr const char* kFaultsKey = "conclave/faults";
constexpr const char* kWarningsKey = "conclave/warnings";
constexpr const char* kNoticesKey = "conclave/notices";

void Attach(absl::Status& status, const char* key, const std::vector<std::string>& lines) {
  // Cord's constructor from a temporary does not link between clang 19 and an Abseil built by GCC.
  const std::string text = absl::StrJoin(lines, "\n");
  if (!lines.empty()) status.SetPayload(key, absl::Cord(text));
}

std::vector<std::string> Attached(const absl::Status& status, const char* key) {
  const auto payload = status.GetPayload(key);
  if (!payload) return {};
  return absl::StrSplit(std::string(*payload), '\n');
}

}  // namespace

void Findings::AddFault(std::string_view kind, std::string_view text) { Add(faults_, kind, text); }

void Findings::AddWarning(std::string_view kind, std::string_view text) {
  Add(warnings_, kind, text);
}

void Findings::AddNotice(std::string_view kind, std::string_view text) {
  Add(notices_, kind, text);
}

bool Findings::HasFault(std::string_view kind) const {
  return std::ranges::find(faults_, kind, &Group::kind) != faults_.end();
}

absl::Status Findings::Verdict() const {
  constexpr size_t kMaxFaultsShown = 20;
  if (faults_.empty()) return absl::OkStatus();

  std::string text = "the checkpoint cannot be loaded:";
  const size_t shown = std::min(faults_.size(), kMaxFaultsShown);
  for (size_t i = 0; i < shown; ++i) text += "\n  - " + Line(faults_[i]);
  if (shown < faults_.size()) text += fmt::format("\n  - and {} more", faults_.size() - shown);
  for (const Group& warning : warnings_) text += "\n  warning: " + Line(warning);
  for (const Group& notice : notices_) text += "\n  note: " + Line(notice);
  absl::Status verdict = InvalidArgument("{}", text);
  Attach(verdict, kFaultsKey, Lines(faults_));
  Attach(verdict, kWarningsKey, Warnings());
  Attach(verdict, kNoticesKey, Notices());
  return verdict;
}

std::vector<std::string> Findings::Lines(const std::vector<Group>& groups) {
  std::vector<std::string> lines;
  lines.reserve(groups.size());
  for (const Group& group : groups) lines.push_back(Line(group));
  return lines;
}

void Findings::Add(std::vector<Group>& groups, std::string_view kind, std::string_view text) {
  const auto group = std::ranges::find(groups, kind, &Group::kind);
  if (group == groups.end()) {
    groups.push_back({.kind = std::string(kind), .example = std::string(text), .count = 1});
  } else {
    ++group->count;
  }
}

std::string Findings::Line(const Group& group) {
  if (group.count == 1) return group.example;
  return fmt::format("{} (and {} more like it)", group.example, group.count - 1);
}

Diagnosis Diagnose(const absl::Status& error) {
  Diagnosis diagnosis = {.faults = Attached(error, kFaultsKey),
                         .warnings = Attached(error, kWarningsKey),
                         .notices = Attached(error, kNoticesKey)};
  if (diagnosis.faults.empty()) diagnosis.faults.emplace_back(Message(error));
  return diagnosis;
}

}  // namespace conclave
