#include "model/common/config.h"

#include <cmath>
#include <span>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/printable.h"
#include "base/status.h"

namespace conclave::model {
namespace {

bool IsNumberIn(const Json& value, Range range) {
  return value.is_number() && value.get<double>() >= range.min && value.get<double>() <= range.max;
}

// 4096.0 is as good as 4096.
bool IsIntegerIn(const Json& value, Range range) {
  return IsNumberIn(value, range) && value.get<double>() == std::floor(value.get<double>());
}

std::string IntegerText(Range range) {
  return fmt::format("a whole number from {:.0f} to {:.0f}", range.min, range.max);
}

std::string NumberText(Range range) {
  return fmt::format("a number from {:g} to {:g}", range.min, range.max);
}

std::span<const Json> Items(const Json* value) {
  if (value == nullptr) return {};
  if (value->is_array()) return value->get_ref<const Json::array_t&>();
  return {value, 1};
}

}  // namespace

Config::Config(Json object, std::string_view file_name, Findings& findings)
    : Config(std::make_shared<const Json>(std::move(object)), Printable(file_name) + ": ", findings,
             std::make_shared<ValueSet>()) {}

Config::Config(std::shared_ptr<const Json> object, std::string context, Findings& findings,
               std::shared_ptr<ValueSet> read)
    : object_(std::move(object)),
      context_(std::move(context)),
      findings_(&findings),
      read_(std::move(read)) {}

Config Config::TextModel() const {
  if (!IsSet("text_config")) return *this;
  Config text = Section("text_config");
  text.outer_ = std::make_shared<const Config>(*this);
  return text;
}

Config Config::ReportingTo(Findings& findings) const {
  return {object_, context_, findings, read_};
}

bool Config::empty() const { return !outer_ && (!object_ || object_->empty()); }

bool Config::IsSet(std::string_view key) const {
  const Json* value = Find(key);
  if (value == nullptr) return false;
  if (value->is_boolean()) return value->get<bool>();
  if (value->is_number()) return value->get<double>() != 0;
  if (value->is_string()) return !value->get_ref<const std::string&>().empty();
  return !value->empty();
}

bool Config::IsNull(std::string_view key) const {
  const Json* object = HolderOf(key).object_.get();
  return object != nullptr && object->contains(key) && Find(key) == nullptr;
}

std::optional<int> Config::OptionalInteger(std::string_view key, Range range) const {
  const Json* value = Take(key);
  if (value == nullptr) return std::nullopt;
  if (IsIntegerIn(*value, range)) return value->get<int>();
  Reject(key, IntegerText(range));
  return std::nullopt;
}

std::optional<double> Config::OptionalNumber(std::string_view key, Range range) const {
  const Json* value = Take(key);
  if (value == nullptr) return std::nullopt;
  if (IsNumberIn(*value, range)) return value->get<double>();
  Reject(key, NumberText(range));
  return std::nullopt;
}

std::optional<std::string> Config::Text(std::string_view key) const {
  const Json* value = Take(key);
  if (value == nullptr) return std::nullopt;
  if (value->is_string()) return value->get<std::string>();
  Reject(key, "a string");
  return std::nullopt;
}

bool Config::Flag(std::string_view key, bool fallback) const {
  const Json* value = Take(key);
  if (value == nullptr) return fallback;
  if (value->is_boolean()) return value->get<bool>();
  Reject(key, "true or false");
  return fallback;
}

std::vector<int> Config::Integers(std::string_view key, Range range) const {
  std::vector<int> integers;
  for (const Json& item : Items(Take(key))) {
    if (!IsIntegerIn(item, range)) {
      Reject(key, IntegerText(range) + ", or a list of them");
      return {};
    }
    integers.push_back(item.get<int>());
  }
  return integers;
}

std::vector<std::string> Config::Texts(std::string_view key) const {
  std::vector<std::string> texts;
  for (const Json& item : Items(Take(key))) {
    if (!item.is_string()) {
      Reject(key, "a list of strings");
      return {};
    }
    texts.push_back(item.get<std::string>());
  }
  return texts;
}

Config Config::Section(std::string_view key) const {
  const Json* value = Find(key);
  if (value != nullptr && !value->is_object()) {
    Reject(key, "an object");
    value = nullptr;
  }
  // The section shares ownership of the whole file.
  const Config& holder = HolderOf(key);
  return {std::shared_ptr<const Json>(holder.object_, value),
          fmt::format("{}{}.", holder.context_, Printable(key, 60)), *findings_, read_};
}

int Config::Integer(std::string_view key, Range range, int fallback) const {
  if (IsNull(key)) Reject(key, IntegerText(range));
  return OptionalInteger(key, range).value_or(fallback);
}

double Config::Number(std::string_view key, Range range, double fallback) const {
  if (IsNull(key)) Reject(key, NumberText(range));
  return OptionalNumber(key, range).value_or(fallback);
}

std::vector<Config::Entry> Config::Entries(bool (*is_wanted)(std::string_view key)) const {
  std::vector<Entry> entries;
  for (const Config* level : {this, outer_.get()}) {
    if (level == nullptr || !level->object_) continue;
    for (const auto& member : level->object_->items()) {
      if (is_wanted(member.key())) level->AddEntries(member.key(), /*depth=*/0, entries);
    }
  }
  return entries;
}

void Config::AddEntries(const std::string& key, int depth, std::vector<Entry>& entries) const {
  constexpr size_t kMaxEntries = 256;
  constexpr int kMaxDepth = 2;
  const Json* value = Find(key);
  if (value == nullptr || entries.size() == kMaxEntries) return;
  if (value->is_object() && depth < kMaxDepth) {
    const Config section = Section(key);
    for (const auto& member : value->items()) section.AddEntries(member.key(), depth + 1, entries);
    return;
  }
  entries.push_back(
      {.path = context_ + Printable(key, 60),
       .key = key,
       .value = value->is_number() ? fmt::format("{:.10g}", value->get<double>()) : Quote(key),
       .was_read = read_->contains(value)});
}

void Config::Warn(std::string_view key, std::string_view consequence) const {
  Warn(Entry{.path = fmt::format("{}{}", HolderOf(key).context_, key), .value = Quote(key)},
       consequence);
}

void Config::Warn(const Entry& entry, std::string_view consequence) const {
  findings_->AddWarning(entry.path,
                        fmt::format("{} is {}, {}", entry.path, entry.value, consequence));
}

void Config::Reject(std::string_view key, std::string_view expected) const {
  Report(key, expected, "Correct the file, or download it again");
}

void Config::Refuse(std::string_view key, std::string_view supported) const {
  Report(key, supported, "That is not implemented, so choose another model");
}

const Config& Config::HolderOf(std::string_view key) const {
  const bool is_own = object_ && object_->contains(key);
  return !is_own && outer_ && outer_->object_->contains(key) ? *outer_ : *this;
}

const Json* Config::Find(std::string_view key) const {
  const Json* object = HolderOf(key).object_.get();
  if (object == nullptr) return nullptr;
  const auto value = object->find(key);
  return value == object->end() || value->is_null() ? nullptr : &*value;
}

const Json* Config::Take(std::string_view key) const {
  const Json* value = Find(key);
  read_->insert(value);
  return value;
}

std::string Config::Quote(std::string_view key) const {
  if (const Json* value = Find(key)) return Printable(value->dump(), 100);
  return IsNull(key) ? "null or a non-finite number" : "nothing";
}

void Config::Require(std::string_view key, std::string_view json) const {
  const Json wanted = Json::parse(json);
  for (const Json& item : Items(Take(key))) {
    if (item != wanted) return Refuse(key, json);
  }
}

void Config::Report(std::string_view key, std::string_view expected,
                    std::string_view advice) const {
  const std::string setting = fmt::format("{}{}", HolderOf(key).context_, key);
  // A setting may be read more than once, and its later faults only follow from the first.
  if (findings_->HasFault(setting)) return;
  findings_->AddFault(
      setting, fmt::format("{}: expected {}, found {}. {}", setting, expected, Quote(key), advice));
}

std::optional<std::string> TypeLabel(const Config& config) {
  return config.Text(config.IsSet("dtype") ? "dtype" : "torch_dtype");
}

}  // namespace conclave::model
