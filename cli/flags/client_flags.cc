#include "cli/flags/client_flags.h"

#include "cli/flags/flag_kinds.h"

namespace conclave::cli {

void AddClientFlags(CLI::App& app, ClientFlags& flags) {
  app.add_option("--server", flags.server, "HOST:PORT of its --grpc-port")
      ->check(CheckHostAndPort)
      ->capture_default_str();
  AddClientKey(app, flags.api_key, "VLLM_API_KEY");
  app.add_flag("--tls", flags.tls, "Use TLS, as each of the next flags also does");
  AddClientSslFlags(app, flags.ssl);
  app.add_option("--tls-server-name", flags.tls_server_name,
                 "The name in the server's certificate, if it is not the one dialled");
  app.parse_complete_callback([&flags] { CheckApiKey(flags.api_key); });
}

void AddChatFlags(CLI::App& app, ChatFlags& flags) {
  AddClientFlags(app, flags.client);
  app.add_option("-q,--quick", flags.quick, "Ask one question and exit");
  app.add_option("--system-prompt", flags.system_prompt, "The conversation's first message");
  app.add_option("--max-tokens", flags.max_tokens, "The longest answer");
  app.add_option("--temperature", flags.temperature, "0 is greedy");
  app.add_option("--seed", flags.seed, "Makes the answers repeatable");
}

}  // namespace conclave::cli
