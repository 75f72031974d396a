#include "cli/flags/credentials.h"

#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>

#include <absl/strings/ascii.h>
#include <fmt/format.h>
#include <openssl/pem.h>
#include <openssl/rand.h>

#include "base/file.h"
#include "base/printable.h"
#include "base/status.h"

namespace conclave::cli {
namespace {

constexpr size_t kMaxTokenBytes = 4096;  // gRPC limits a call's metadata to 8 KiB
constexpr size_t kMaxPemBytes = 4 << 20;

absl::StatusOr<std::string> ReadFileOf(std::string_view flag, const std::string& path) {
  absl::StatusOr<std::string> text = ReadTextStream(path, kMaxPemBytes);
  RETURN_IF_ERROR(WithContext(text.status(), flag));
  return text;
}

absl::StatusOr<std::string> ReadToken(const std::string& file) {
  const char* const variable = std::getenv(kTokenVariable);
  if (file.empty() && variable == nullptr) return "";
  ASSIGN_OR_RETURN(std::string token, file.empty() ? absl::StatusOr<std::string>(variable)
                                                   : ReadFileOf("--cluster-token-file", file));
  absl::StripAsciiWhitespace(&token);
  if (IsPrintableSecret(token) && token.size() <= kMaxTokenBytes) return token;
  return InvalidArgument("{} must hold 1 to {} ASCII letters, digits or punctuation marks",
                         file.empty() ? kTokenVariable : "--cluster-token-file", kMaxTokenBytes);
}

// The first object of its kind in the text, or null.
template <typename Object>
std::shared_ptr<Object> ParsePem(const std::string& text,
                                 Object* (*read)(BIO*, Object**, pem_password_cb*, void*),
                                 void (*release)(Object*)) {
  const std::shared_ptr<BIO> input(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())),
                                   BIO_free);
  const auto no_password = [](char* /*out*/, int /*size*/, int /*writing*/, void* /*data*/) {
    return -1;
  };
  return {read(input.get(), nullptr, no_password, nullptr), release};
}

struct PemFile {
  std::string_view flag;
  const std::string& path;  // empty if the flag is not given
};

absl::StatusOr<std::string> ReadCertificates(const PemFile& file) {
  if (file.path.empty()) return "";
  ASSIGN_OR_RETURN(std::string text, ReadFileOf(file.flag, file.path));
  if (ParsePem(text, PEM_read_bio_X509, X509_free)) return text;
  return InvalidArgument("{} holds no PEM certificate", file.flag);
}

absl::StatusOr<TlsIdentity> ReadTlsIdentity(const PemFile& certificate_file,
                                            const PemFile& key_file, const PemFile& authorities) {
  TlsIdentity tls;
  ASSIGN_OR_RETURN(tls.certificate, ReadCertificates(certificate_file));
  ASSIGN_OR_RETURN(tls.authorities, ReadCertificates(authorities));
  if (tls.certificate.empty()) return tls;
  ASSIGN_OR_RETURN(tls.key, ReadFileOf(key_file.flag, key_file.path));
  const auto certificate = ParsePem(tls.certificate, PEM_read_bio_X509, X509_free);
  const auto key = ParsePem(tls.key, PEM_read_bio_PrivateKey, EVP_PKEY_free);
  if (!key) return InvalidArgument("{} holds no unencrypted PEM key", key_file.flag);
  if (X509_check_private_key(certificate.get(), key.get()) != 1) {
    return InvalidArgument("{} is not the key of {}", key_file.flag, certificate_file.flag);
  }
  return tls;
}

bool IsLoopbackAddress(const sockaddr& address) {
  if (address.sa_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
  }
  return ntohl(reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr) >> IN_CLASSA_NSHIFT ==
         IN_LOOPBACKNET;
}

}  // namespace

bool IsPrintableSecret(std::string_view secret) {
  return !secret.empty() &&
         std::ranges::all_of(secret, [](char symbol) { return symbol > ' ' && symbol <= '~'; });
}

absl::StatusOr<ControlCredentials> ReadCredentials(const SecurityFlags& flags) {
  ControlCredentials credentials{.server_name = flags.tls_server_name};
  ASSIGN_OR_RETURN(credentials.token, ReadToken(flags.token_file));
  if (!flags.tls_certificate.empty()) {
    ASSIGN_OR_RETURN(credentials.tls, ReadTlsIdentity({"--control-tls-cert", flags.tls_certificate},
                                                      {"--control-tls-key", flags.tls_key},
                                                      {"--control-tls-ca", flags.tls_authorities}));
  }
  return credentials;
}

absl::StatusOr<TlsIdentity> ReadSslFiles(const SslFlags& flags) {
  const PemFile certificate = {"--ssl-certfile", flags.certificate};
  return ReadTlsIdentity(certificate,
                         flags.key.empty() ? certificate : PemFile{"--ssl-keyfile", flags.key},
                         {"--ssl-ca-certs", flags.authorities});
}

std::string NewClusterToken() {
  std::array<unsigned char, 16> bytes{};
  CONCLAVE_CHECK(RAND_bytes(bytes.data(), bytes.size()) == 1);
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

bool IsLoopback(const std::string& host) {
  addrinfo* found = nullptr;
  getaddrinfo(host.c_str(), nullptr, nullptr, &found);
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> addresses(found, freeaddrinfo);
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    if (!IsLoopbackAddress(*each->ai_addr)) return false;
  }
  return found != nullptr;
}

}  // namespace conclave::cli
