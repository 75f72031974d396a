#include "cli/flags/shared_flags.h"

#include <cstdlib>

#include "base/status.h"
#include "cli/flags/credentials.h"
#include "cli/flags/flag_kinds.h"

namespace conclave::cli {

void AddDeviceFlags(CLI::App& app, DeviceFlags& flags) {
  app.add_option("--device", flags.device, "Where the model runs")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}))
      ->capture_default_str();
  AddCount(app, "--threads", flags.threads, 1024, "For each rank; by default they share the cores");
}

void AddLogFormat(CLI::App& app, std::string& format) {
  app.add_option("--log-format", format, "json writes one object a line")
      ->check(CLI::IsMember({"text", "json"}))
      ->capture_default_str();
}

CLI::Option* AddSecurityFlags(CLI::App& app, SecurityFlags& flags) {
  const auto add = [&](const char* name, std::string& path, const char* help) {
    return app.add_option(name, path, help)->check(CheckNotEmpty);
  };
  add("--cluster-token-file", flags.token_file,
      "The secret that workers present; by default $CONCLAVE_CLUSTER_TOKEN");
  CLI::Option* const certificate = add("--control-tls-cert", flags.tls_certificate,
                                       "A PEM certificate, for mutual TLS on the control port");
  for (CLI::Option* const other :
       {add("--control-tls-key", flags.tls_key, "Its key"),
        add("--control-tls-ca", flags.tls_authorities, "Who may have signed the other side's")}) {
    certificate->needs(other);
    other->needs(certificate);
  }
  return certificate;
}

void AddSslFlags(CLI::App& app, SslFlags& flags, const char* certificate_help,
                 const char* authorities_help) {
  CLI::Option* const certificate =
      app.add_option("--ssl-certfile", flags.certificate, certificate_help)->check(CheckNotEmpty);
  app.add_option("--ssl-keyfile", flags.key, "Its key, if that is in another file")
      ->needs(certificate);
  app.add_option("--ssl-ca-certs", flags.authorities, authorities_help)->check(CheckNotEmpty);
}

void AddClientSslFlags(CLI::App& app, SslFlags& flags) {
  AddSslFlags(app, flags, "A PEM certificate to show to the server",
              "Who may have signed the server's; by default those that the system trusts");
}

// Not CLI11's envname, which in some versions drops a value that it finds invalid. The peer's
// variable counts as unset when it is empty, as it does there.
std::optional<std::string> KeyInEnvironment(const char* peer_variable) {
  if (const char* key = std::getenv("CONCLAVE_API_KEY")) return key;
  if (const char* key = std::getenv(peer_variable); key != nullptr && *key != '\0') return key;
  return std::nullopt;
}

void AddClientKey(CLI::App& app, std::optional<std::string>& key, const char* peer_variable) {
  key = KeyInEnvironment(peer_variable);
  app.add_option(
      "--api-key", key,
      fmt::format("The server's key; by default $CONCLAVE_API_KEY or ${}", peer_variable));
}

void CheckApiKey(const std::optional<std::string>& key) {
  if (key && !IsPrintableSecret(*key)) {
    throw CLI::ValidationError("--api-key or its variable",
                               "it must be one or more ASCII letters, digits or punctuation marks");
  }
}

}  // namespace conclave::cli
