#include "text/chat/chat_template.h"

#include <nlohmann/json.hpp>

#include "base/printable.h"
#include "base/status.h"
#include "base/unicode.h"
#include "text/jinja/error.h"
#include "text/jinja/parser.h"
#include "text/jinja/renderer.h"

namespace conclave::text {
namespace {

constexpr size_t kMaxSourceBytes = size_t{1} << 20;

jinja::Value ToString(const std::string& text) {
  if (!IsUtf8(text)) jinja::Fail("a variable holds text that is not UTF-8");
  return text;
}

jinja::Value ToValue(const OrderedJson& json, int& depth) {
  const jinja::Nesting nesting(depth, jinja::kNamespaceDepth);
  if (json.is_object()) {
    jinja::Entries entries;
    entries.reserve(json.size());
    for (const auto& [key, value] : json.get_ref<const OrderedJson::object_t&>()) {
      entries.emplace_back(ToString(key), ToValue(value, depth));
    }
    return jinja::Value::Dict(std::move(entries));
  }
  if (json.is_array()) {
    jinja::Items items;
    items.reserve(json.size());
    for (const OrderedJson& item : json) items.push_back(ToValue(item, depth));
    return jinja::Value::List(std::move(items));
  }
  if (json.is_string()) return ToString(json.get_ref<const std::string&>());
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number_unsigned()) return jinja::Integer{json.get<uint64_t>()};
  if (json.is_number_integer()) return jinja::Integer{json.get<int64_t>()};
  return jinja::Value::None();
}

absl::Status ToStatus(const jinja::Error& error) {
  const std::string message = Printable(error.message, 1000);
  if (error.raised_by_template || error.line == 0) {
    return InvalidArgument("chat template: {}", message);
  }
  return InvalidArgument("chat template, line {}: {}", error.line, message);
}

class JinjaTemplate final : public ChatTemplate {
 public:
  JinjaTemplate(const std::string& source, TemplateLimits limits)
      : source_(source), program_(jinja::Parse(source)), limits_(limits) {}

  absl::StatusOr<std::string> Render(const OrderedJson& variables) const override {
    const jinja::Budget budget(limits_.steps, limits_.bytes);
    try {
      int depth = 0;
      return jinja::Render(program_, ToValue(variables, depth));
    } catch (const jinja::Error& error) {
      return ToStatus(error);
    }
  }

  std::string_view markup() const override { return source_; }

 private:
  const std::string source_;
  const jinja::Block program_;
  const TemplateLimits limits_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ChatTemplate>> ChatTemplate::Compile(const std::string& source,
                                                                    TemplateLimits limits) {
  if (source.size() > kMaxSourceBytes) {
    return InvalidArgument("chat template: expected at most {} bytes, found {}", kMaxSourceBytes,
                           source.size());
  }
  if (!IsUtf8(source)) return InvalidArgument("chat template: the source is not UTF-8");
  try {
    return std::make_unique<JinjaTemplate>(source, limits);
  } catch (const jinja::Error& error) {
    return ToStatus(error);
  }
}

}  // namespace conclave::text
