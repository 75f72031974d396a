// The environment variables that huggingface_hub reads, with its defaults, and two of our own.
#pragma once

#include <chrono>
#include <filesystem>
#include <string>

#include <absl/status/statusor.h>

namespace conclave::checkpoint {

struct HubSettings {
  std::string endpoint;              // without a final slash
  std::filesystem::path cache;       // absolute
  std::string token;                 // may be empty
  std::filesystem::path token_file;  // empty unless the token comes from there
  std::string login_client;          // the OAuth client to which `hf auth login` has tokens issued
  std::string ca_bundle;             // empty for the system's
  bool offline = false;
  // How long a connection may stay silent.
  std::chrono::seconds query_timeout{};
  std::chrono::seconds download_timeout{};
  int reserve_percent = 0;  // of the cache's file system, which a download must leave free
};

absl::StatusOr<HubSettings> HubSettingsFromEnvironment();

// Empty if the file cannot be read.
absl::StatusOr<std::string> ReadTokenFile(const std::filesystem::path& path);

}  // namespace conclave::checkpoint
