#include "text/bpe/tokenizer_file.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <stdexcept>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/printable.h"
#include "base/status.h"

namespace conclave::text::bpe {
namespace {

bool IsTokenId(const Json& value) {
  return value.is_number_unsigned() && value.get<uint64_t>() <= kMaxTokenId;
}

// A parser callback that diverts model.vocab and model.merges from the document as they are read.
// It can stop the parser only by throwing.
class TableExtractor {
 public:
  using Event = Json::parse_event_t;

  explicit TableExtractor(TokenizerFile& file) : file_(file) {}

  // True to keep the element in the document.
  bool operator()(int depth, Event event, Json& element) {
    if (depth > kMaxJsonDepth) throw std::runtime_error("JSON is nested too deeply");
    if (event == Event::key && depth == 1) in_model_ = element == "model";
    if (event == Event::key && depth == 2) member_ = element.get<std::string>();
    if (!in_model_ || depth != 3) return true;
    if (member_ == "vocab") return TakeVocabulary(event, element);
    if (member_ == "merges") return TakeMerge(event, element);
    return true;
  }

 private:
  bool TakeVocabulary(Event event, const Json& element) {
    if (event == Event::key) {
      file_.spellings.Append(element.get_ref<const std::string&>());
      return false;
    }
    // Other kinds of model list their vocabulary. They are refused later, by name.
    if (file_.spellings.size() == file_.ids.size()) return true;
    if (event != Event::value || !IsTokenId(element)) {
      throw std::runtime_error(fmt::format("model.vocab: expected an id from 0 to {} for '{}'",
                                           kMaxTokenId, file_.spellings[file_.ids.size()]));
    }
    file_.ids.push_back(element.get<int32_t>());
    return false;
  }

  bool TakeMerge(Event event, const Json& element) {
    if (event == Event::array_start) return true;
    if (event == Event::array_end && element.size() == 2 && element[0].is_string() &&
        element[1].is_string()) {
      file_.merge_halves.Append(element[0].get_ref<const std::string&>());
      file_.merge_halves.Append(element[1].get_ref<const std::string&>());
      return false;
    }
    std::string_view merge;
    if (element.is_string()) merge = element.get_ref<const std::string&>();
    if (merge.starts_with("#version")) return false;
    if (std::ranges::count(merge, ' ') != 1) {
      throw std::runtime_error(
          fmt::format("model.merges[{}]: expected two tokens", file_.merge_halves.size() / 2));
    }
    file_.merge_halves.Append(merge.substr(0, merge.find(' ')));
    file_.merge_halves.Append(merge.substr(merge.find(' ') + 1));
    return false;
  }

  TokenizerFile& file_;
  bool in_model_ = false;
  std::string member_;
};

absl::StatusOr<Json> ParseExtractingTables(const std::string& text, TokenizerFile& file) {
  try {
    return Json::parse(text, TableExtractor(file));
  } catch (const Json::exception& error) {
    const std::string_view reason = error.what();
    return InvalidArgument("invalid JSON: {}", Printable(reason.substr(reason.find("] ") + 2)));
  } catch (const std::runtime_error& error) {
    return InvalidArgument("{}", Printable(error.what()));
  }
}

}  // namespace

Setting::Setting(const Json& value, std::string path) : value_(&value), path_(std::move(path)) {}

Setting Setting::operator[](const std::string& key) const {
  static const Json absent;
  return {value_->contains(key) ? (*value_)[key] : absent,
          (path_.empty() ? "" : path_ + ".") + Printable(key)};
}

bool Setting::is_null() const { return value_->is_null(); }
bool Setting::is_string() const { return value_->is_string(); }
bool Setting::is_object() const { return value_->is_object(); }

std::vector<std::string> Setting::Keys() const {
  std::vector<std::string> keys;
  if (!is_object()) return keys;
  for (const auto& member : value_->items()) keys.push_back(member.key());
  return keys;
}

absl::StatusOr<std::string> Setting::String(std::optional<std::string> fallback) const {
  if (is_null() && fallback) return *std::move(fallback);
  if (!value_->is_string()) return Mismatch("a string");
  return value_->get<std::string>();
}

absl::StatusOr<bool> Setting::Flag(bool fallback) const {
  if (is_null()) return fallback;
  if (!value_->is_boolean()) return Mismatch("true or false");
  return value_->get<bool>();
}

absl::StatusOr<int32_t> Setting::Integer() const {
  if (!IsTokenId(*value_)) return Mismatch(fmt::format("an integer from 0 to {}", kMaxTokenId));
  return value_->get<int32_t>();
}

absl::StatusOr<std::vector<Setting>> Setting::Items() const {
  if (!is_null() && !value_->is_array()) return Mismatch("a list");
  std::vector<Setting> items;
  for (const Json& item : *value_) {
    items.emplace_back(item, fmt::format("{}[{}]", path_, items.size()));
  }
  return items;
}

absl::StatusOr<std::vector<Setting>> Setting::Stages(const std::string& sequence_key) const {
  // Pre-tokenizers call each other recursively.
  constexpr size_t kMaxStages = 64;
  std::vector<Setting> stages;
  if (is_null()) return stages;
  ASSIGN_OR_RETURN(const std::string type, (*this)["type"].String());
  if (type != "Sequence") return std::vector{*this};
  ASSIGN_OR_RETURN(const std::vector<Setting> items, (*this)[sequence_key].Items());
  for (const Setting& item : items) {
    ASSIGN_OR_RETURN(const std::vector<Setting> inner, item.Stages(sequence_key));
    std::ranges::copy(inner, std::back_inserter(stages));
    if (stages.size() > kMaxStages) return Mismatch(fmt::format("at most {} stages", kMaxStages));
  }
  return stages;
}

absl::Status Setting::Unsupported() const {
  return Unimplemented("{}: {} is not supported", path_, Printable(value_->dump(), 100));
}

absl::Status Setting::Mismatch(std::string_view expected) const {
  return InvalidArgument("{}: expected {}, found {}", path_, expected,
                         is_null() ? "nothing" : Printable(value_->dump(), 100));
}

absl::StatusOr<TokenizerFile> ReadTokenizerFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  const std::string name = Printable(path.filename().string());
  TokenizerFile file;
  absl::StatusOr<Json> rest = ParseExtractingTables(text, file);
  if (!rest.ok()) return WithContext(rest.status(), name);
  if (!rest->is_object()) {
    return InvalidArgument("{}: expected a JSON object, found {}", name, rest->type_name());
  }
  file.rest = std::make_shared<Json>(*std::move(rest));
  return file;
}

}  // namespace conclave::text::bpe
