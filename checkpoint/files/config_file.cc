#include "checkpoint/files/config_file.h"

#include <utility>

#include <nlohmann/json.hpp>

#include "base/status.h"

namespace conclave::checkpoint {

absl::StatusOr<model::Config> ReadConfig(const std::filesystem::path& path, Findings& findings) {
  ASSIGN_OR_RETURN(Json object, ReadJsonObject(path));
  return model::Config(std::move(object), path.filename().string(), findings);
}

}  // namespace conclave::checkpoint
