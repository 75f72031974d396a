// Typed and bounded access to a model's JSON settings.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/findings.h"
#include "base/json.h"

namespace conclave::model {

// Both ends are included.
struct Range {
  double min = 0;
  double max = 0;
};

inline constexpr Range kPositive = {1e-30, 1e30};

// One object in a settings file. A value of the wrong type or outside its range is reported as a
// fault and then read as if it were absent, so callers need no error path and all faults are found
// in one pass.
class Config {
 public:
  struct Entry {
    std::string path;  // printable, such as "config.json: rope_scaling.factor"
    std::string key;
    std::string value;      // printable, and the same for 1 and 1.0
    bool was_read = false;  // as a number, a string, a flag or a list
  };

  // A whole file's settings. `findings` must outlive them.
  Config(Json object, std::string_view file_name, Findings& findings);

  // The text model's settings: `text_config`, and for the keys that it lacks, this object.
  Config TextModel() const;

  // A whole file's settings, whose findings go elsewhere. What either reads counts as read.
  Config ReportingTo(Findings& findings) const;

  bool empty() const;
  // Whether the value is other than absent, null, false, zero or empty, as in a Python condition.
  bool IsSet(std::string_view key) const;
  bool IsNull(std::string_view key) const;

  // These take null for absent.
  std::optional<int> OptionalInteger(std::string_view key, Range range) const;
  std::optional<double> OptionalNumber(std::string_view key, Range range) const;
  std::optional<std::string> Text(std::string_view key) const;
  bool Flag(std::string_view key, bool fallback = false) const;
  // A lone value counts as a list of one.
  std::vector<int> Integers(std::string_view key, Range range) const;
  std::vector<std::string> Texts(std::string_view key) const;
  // An absent section has no keys.
  Config Section(std::string_view key) const;

  // These refuse null, which is also how NaN arrives: it must not become the default unnoticed.
  int Integer(std::string_view key, Range range, int fallback) const;
  double Number(std::string_view key, Range range, double fallback) const;

  // The values under the keys that `is_wanted` picks, at both of a text model's levels and within
  // sections. Nulls are left out, and so are all after the first few hundred.
  std::vector<Entry> Entries(bool (*is_wanted)(std::string_view key)) const;

  // Reports the value as a warning, followed by `consequence`.
  void Warn(std::string_view key, std::string_view consequence) const;
  void Warn(const Entry& entry, std::string_view consequence) const;
  // Reports that the value, which the message quotes, is a mistake.
  void Reject(std::string_view key, std::string_view expected) const;
  // Reports that the value is valid but asks for something that is not implemented.
  void Refuse(std::string_view key, std::string_view supported) const;
  // Refuses any value but `json`, or a list of nothing else. An absent one is taken to be that.
  void Require(std::string_view key, std::string_view json) const;
  // Reports a fault that has a remedy of its own.
  void Report(std::string_view key, std::string_view expected, std::string_view advice) const;

 private:
  using ValueSet = std::set<const Json*>;

  Config(std::shared_ptr<const Json> object, std::string context, Findings& findings,
         std::shared_ptr<ValueSet> read);

  const Config& HolderOf(std::string_view key) const;
  // Null when the key is absent or its value is null.
  const Json* Find(std::string_view key) const;
  // The same, and notes that the value was read.
  const Json* Take(std::string_view key) const;
  void AddEntries(const std::string& key, int depth, std::vector<Entry>& entries) const;
  std::string Quote(std::string_view key) const;

  std::shared_ptr<const Json> object_;  // may be null
  std::string context_;                 // such as "config.json: rope_scaling."
  Findings* findings_;
  std::shared_ptr<ValueSet> read_;       // for the whole file
  std::shared_ptr<const Config> outer_;  // has the keys that object_ lacks; may be null
};

// The type that the config says its floats have, under either of transformers' names for the key.
std::optional<std::string> TypeLabel(const Config& config);

}  // namespace conclave::model
