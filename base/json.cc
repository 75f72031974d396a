#include "base/json.h"

#include <string>
#include <type_traits>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/json_scan.h"
#include "base/json_text.h"
#include "base/printable.h"
#include "base/status.h"

namespace conclave {
namespace {

// A tree can take dozens of times the memory of its text.
constexpr size_t kMaxSettingsBytes = size_t{64} << 20;

absl::Status SyntaxError(const nlohmann::json::exception& error) {
  // The message opens with the library's "[json.exception...] " and may end by quoting the input.
  std::string_view reason = error.what();
  reason.remove_prefix(reason.find("] ") + 2);
  return InvalidArgument("invalid JSON: {}",
                         Printable(reason.substr(0, reason.find("; last read"))));
}

template <typename Value>
absl::StatusOr<Value> Parse(std::string_view text) {
  RETURN_IF_ERROR(CheckJsonLimits(text, std::is_same_v<Value, OrderedJson>));
  try {
    return Value::parse(text.begin(), text.end());
  } catch (const nlohmann::json::exception& error) {
    return SyntaxError(error);
  }
}

class Scanner final : public Json::json_sax_t {
 public:
  explicit Scanner(const JsonVisitor& visit) : visit_(visit) {}

  const absl::Status& status() const { return status_; }

  bool null() override { return Emit(Kind::kOther, "null"); }
  bool boolean(bool /*value*/) override { return Emit(Kind::kOther, "boolean"); }
  bool number_integer(int64_t /*value*/) override { return Emit(Kind::kOther, "negative number"); }
  bool number_unsigned(uint64_t value) override { return Emit(Kind::kUnsigned, "number", value); }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return Emit(Kind::kOther, "real number");
  }
  bool string(std::string& value) override { return Emit(Kind::kString, value); }
  bool binary(binary_t& /*value*/) override { return Emit(Kind::kOther, "binary"); }
  bool key(std::string& value) override {
    key_ = value;
    return true;
  }
  bool start_object(size_t /*size*/) override { return Start(Kind::kObject, "object"); }
  bool start_array(size_t /*size*/) override { return Start(Kind::kArray, "array"); }
  bool end_object() override { return End(); }
  bool end_array() override { return End(); }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    status_ = SyntaxError(error);
    return false;
  }

 private:
  using Kind = JsonEvent::Kind;

  bool Emit(Kind kind, std::string_view text, uint64_t number = 0) {
    status_ = visit_({.kind = kind, .depth = depth_, .key = key_, .text = text, .number = number});
    key_.clear();
    return status_.ok();
  }
  bool Start(Kind kind, std::string_view text) {
    const bool goes_on = Emit(kind, text);
    ++depth_;
    return goes_on;
  }
  bool End() {
    --depth_;
    return Emit(Kind::kEnd, "");
  }

  const JsonVisitor& visit_;
  absl::Status status_;
  std::string key_;
  int depth_ = 0;
};

std::string WithoutNonFiniteNumbers(std::string text) {
  if (text.find("NaN") == std::string::npos && text.find("Infinity") == std::string::npos) {
    return text;
  }
  std::string strict;
  strict.reserve(text.size());
  for (size_t at = 0; at < text.size();) {
    const std::string_view rest = std::string_view(text).substr(at);
    std::string_view kept = rest.substr(0, rest[0] == '"' ? EndOfJsonString(rest, 0) + 1 : 1);
    size_t consumed = kept.size();
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!rest.starts_with(word)) continue;
      kept = "null";
      consumed = word.size();
    }
    strict += kept;
    at += consumed;
  }
  return strict;
}

absl::Status NotAnObject(std::string_view found) {
  return InvalidArgument("expected a JSON object, found {}", found);
}

}  // namespace

absl::StatusOr<Json> ParseJson(std::string_view text) { return Parse<Json>(text); }

absl::StatusOr<OrderedJson> ParseOrderedJson(std::string_view text) {
  return Parse<OrderedJson>(text);
}

absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(std::string text, ReadTextFile(path, kMaxSettingsBytes));
  absl::StatusOr<Json> value = ParseJson(WithoutNonFiniteNumbers(std::move(text)));
  if (value.ok() && !value->is_object()) value = NotAnObject(value->type_name());
  RETURN_IF_ERROR(WithContext(value.status(), Printable(path.filename().string())));
  return value;
}

absl::Status ScanJson(std::string_view text, const JsonVisitor& visit) {
  RETURN_IF_ERROR(CheckJsonLimits(text, /*ordered=*/false));
  Scanner scanner(visit);
  Json::sax_parse(text.begin(), text.end(), &scanner);
  return scanner.status();
}

absl::Status ScanJsonObject(const std::filesystem::path& path, const JsonVisitor& visit) {
  ASSIGN_OR_RETURN(std::string text, ReadTextFile(path));
  const auto visit_members = [&](const JsonEvent& event) {
    using enum JsonEvent::Kind;
    if (event.depth > 0 || event.kind == kObject || event.kind == kEnd) return visit(event);
    return NotAnObject(event.type_name());
  };
  return WithContext(ScanJson(WithoutNonFiniteNumbers(std::move(text)), visit_members),
                     Printable(path.filename().string()));
}

absl::StatusOr<Json> ReadOptionalJsonObject(const std::filesystem::path& path) {
  absl::StatusOr<Json> object = ReadJsonObject(path);
  if (absl::IsNotFound(object.status())) return Json::object();
  return object;
}

}  // namespace conclave
