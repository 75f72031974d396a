// The flags of `status` and `chat`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cli/flags/shared_flags.h"

namespace conclave::cli {

struct ClientFlags {
  std::string server = "127.0.0.1:" + std::to_string(kDefaultGrpcPort);
  std::optional<std::string> api_key;
  bool tls = false;  // any of the two below turns it on too
  SslFlags ssl;
  std::string tls_server_name;
};

struct ChatFlags {
  ClientFlags client;
  std::optional<std::string> system_prompt;
  std::optional<std::string> quick;  // one question, in place of a conversation
  std::optional<int> max_tokens;
  std::optional<float> temperature;
  std::optional<int64_t> seed;
};

void AddClientFlags(CLI::App& app, ClientFlags& flags);
void AddChatFlags(CLI::App& app, ChatFlags& flags);

}  // namespace conclave::cli
