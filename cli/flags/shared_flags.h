// Flags that several subcommands have.
#pragma once

#include <optional>
#include <string>

// CLI11 is slow to compile, so only the files that declare flags include it.
namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
class Option;
}  // namespace CLI

namespace conclave::cli {

inline constexpr int kDefaultGrpcPort = 50051;
inline constexpr int kMaxRanks = 1024;

struct DeviceFlags {
  std::string device = "auto";
  int threads = 0;  // for each rank; 0 divides the cores among the machine's ranks
};

// All but the last are paths, and empty if not given.
struct SecurityFlags {
  std::string token_file;
  std::string tls_certificate;
  std::string tls_key;
  std::string tls_authorities;
  std::string tls_server_name;
};

// For one end of a connection to a client port. They are paths, and empty if not given.
struct SslFlags {
  std::string certificate;
  std::string key;  // if empty, the certificate's file holds it
  std::string authorities;
};

void AddDeviceFlags(CLI::App& app, DeviceFlags& flags);
void AddLogFormat(CLI::App& app, std::string& format);
// Returns the flag of the certificate.
CLI::Option* AddSecurityFlags(CLI::App& app, SecurityFlags& flags);
void AddSslFlags(CLI::App& app, SslFlags& flags, const char* certificate_help,
                 const char* authorities_help);
void AddClientSslFlags(CLI::App& app, SslFlags& flags);
// CONCLAVE_API_KEY, or else vLLM's or OpenAI's variable.
std::optional<std::string> KeyInEnvironment(const char* peer_variable);
void AddClientKey(CLI::App& app, std::optional<std::string>& key, const char* peer_variable);
// Throws CLI::ValidationError.
void CheckApiKey(const std::optional<std::string>& key);

}  // namespace conclave::cli
