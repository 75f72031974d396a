#include "text/bpe/post_processor.h"

#include <string>

#include "base/status.h"

namespace conclave::text::bpe {
namespace {

absl::Status AppendSpecialToken(const Setting& item, const Setting& definitions,
                                std::vector<int32_t>& tokens) {
  ASSIGN_OR_RETURN(const std::string name, item["SpecialToken"]["id"].String());
  const Setting definition = definitions[name];
  if (definition.is_null()) return InvalidArgument("{} is missing", definition.path());
  ASSIGN_OR_RETURN(const std::vector<Setting> ids, definition["ids"].Items());
  for (const Setting& id : ids) {
    ASSIGN_OR_RETURN(tokens.emplace_back(), id.Integer());
  }
  return absl::OkStatus();
}

absl::StatusOr<PostProcessor> ReadTemplate(const Setting& setting) {
  ASSIGN_OR_RETURN(const std::vector<Setting> items, setting["single"].Items());
  PostProcessor processor;
  int texts = 0;
  for (const Setting& item : items) {
    if (item["Sequence"].is_null()) {
      RETURN_IF_ERROR(AppendSpecialToken(item, setting["special_tokens"],
                                         texts == 0 ? processor.before : processor.after));
    } else {
      ++texts;
    }
  }
  if (texts != 1) return setting["single"].Unsupported();
  return processor;
}

}  // namespace

absl::StatusOr<PostProcessor> PostProcessor::Read(const Setting& setting) {
  ASSIGN_OR_RETURN(const std::vector<Setting> stages, setting.Stages("processors"));
  PostProcessor whole;
  for (const Setting& stage : stages) {
    ASSIGN_OR_RETURN(const std::string type, stage["type"].String());
    if (type == "ByteLevel") continue;  // it only adjusts offsets
    if (type != "TemplateProcessing") return stage["type"].Unsupported();
    ASSIGN_OR_RETURN(const PostProcessor outer, ReadTemplate(stage));
    whole.before.insert(whole.before.begin(), outer.before.begin(), outer.before.end());
    whole.after.insert(whole.after.end(), outer.after.begin(), outer.after.end());
  }
  return whole;
}

}  // namespace conclave::text::bpe
