// Collects what is wrong with a checkpoint, so that one attempt to load it reports everything.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/status.h>

namespace conclave {

// Findings of one `kind` are counted together, and the first stands for them all. A kind is only a
// key and is never shown. A text is one printable line; a fault's says what was expected, what was
// found and what to do.
class Findings {
 public:
  void AddFault(std::string_view kind, std::string_view text);
  // For a disagreement that the tensors settled. The text says which side was believed.
  void AddWarning(std::string_view kind, std::string_view text);
  // For what was set aside or assumed.
  void AddNotice(std::string_view kind, std::string_view text);

  bool has_faults() const { return !faults_.empty(); }
  bool HasFault(std::string_view kind) const;
  // OK without faults. Otherwise an error that lists them, and then the rest, a line each.
  absl::Status Verdict() const;
  std::vector<std::string> Warnings() const { return Lines(warnings_); }
  std::vector<std::string> Notices() const { return Lines(notices_); }

 private:
  struct Group {
    std::string kind;
    std::string example;
    size_t count = 0;
  };

  static void Add(std::vector<Group>& groups, std::string_view kind, std::string_view text);
  static std::string Line(const Group& group);
  static std::vector<std::string> Lines(const std::vector<Group>& groups);

  std::vector<Group> faults_;
  std::vector<Group> warnings_;
  std::vector<Group> notices_;
};

// Why a model cannot be loaded, a line for each entry.
struct Diagnosis {
  std::vector<std::string> faults;
  std::vector<std::string> warnings;
  std::vector<std::string> notices;
};

// Takes a Findings::Verdict apart again. Any other error is a single fault.
Diagnosis Diagnose(const absl::Status& error);

}  // namespace conclave
