#include "net/transport.h"

#include <sys/socket.h>

#include <cerrno>
#include <string>
#include <vector>

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include "base/status.h"

namespace conclave::net {
namespace {

using Outcome = Transfer::Outcome;

class PlainTransport final : public Transport {
 public:
  explicit PlainTransport(int socket) : socket_(socket) {}

  Transfer Read(std::span<char> room) override {
    return Describe(recv(socket_, room.data(), room.size(), 0), Outcome::kAwaitsReadable);
  }
  Transfer Write(std::string_view data) override {
    return Describe(send(socket_, data.data(), data.size(), MSG_NOSIGNAL),
                    Outcome::kAwaitsWritable);
  }
  void EndWriting() override { shutdown(socket_, SHUT_WR); }

 private:
  static Transfer Describe(ssize_t count, Outcome if_blocked) {
    if (count > 0) return {Outcome::kMoved, static_cast<size_t>(count)};
    return {count < 0 && errno == EAGAIN ? if_blocked : Outcome::kEnded};
  }

  int socket_;
};

class TlsTransport final : public Transport {
 public:
  TlsTransport(SSL_CTX* context, int socket) : session_(SSL_new(context), SSL_free) {
    CONCLAVE_CHECK(session_ && SSL_set_fd(session_.get(), socket) == 1);
    SSL_set_accept_state(session_.get());
  }

  Transfer Read(std::span<char> room) override {
    return Attempt(SSL_read_ex, room.data(), room.size());
  }
  Transfer Write(std::string_view data) override {
    return Attempt(SSL_write_ex, data.data(), data.size());
  }
  void EndWriting() override {
    if (!broken_) SSL_shutdown(session_.get());
    shutdown(SSL_get_fd(session_.get()), SHUT_WR);
  }

 private:
  template <typename Operation, typename Byte>
  Transfer Attempt(Operation operation, Byte* data, size_t size) {
    if (broken_) return {Outcome::kEnded};
    // Another connection's error would be taken for this one's.
    ERR_clear_error();
    size_t bytes = 0;
    switch (SSL_get_error(session_.get(), operation(session_.get(), data, size, &bytes))) {
      case SSL_ERROR_NONE:
        return {Outcome::kMoved, bytes};
      case SSL_ERROR_WANT_READ:
        return {Outcome::kAwaitsReadable};
      case SSL_ERROR_WANT_WRITE:
        return {Outcome::kAwaitsWritable};
      case SSL_ERROR_ZERO_RETURN:
        return {Outcome::kEnded};
      default:
        broken_ = true;
        return {Outcome::kEnded};
    }
  }

  std::unique_ptr<SSL, decltype(&SSL_free)> session_;
  bool broken_ = false;  // OpenSSL forbids any use of a session after a fatal error
};

std::shared_ptr<BIO> InputOf(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

int NoPassword(char* /*out*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

std::vector<std::shared_ptr<X509>> CertificatesIn(const std::string& pem) {
  const std::shared_ptr<BIO> input = InputOf(pem);
  std::vector<std::shared_ptr<X509>> certificates;
  while (X509* next = PEM_read_bio_X509(input.get(), nullptr, NoPassword, nullptr)) {
    certificates.emplace_back(next, X509_free);
  }
  ERR_clear_error();
  return certificates;
}

absl::Status Check(bool accepted, std::string_view flag) {
  if (accepted) return absl::OkStatus();
  const char* const reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  return InvalidArgument("{} cannot be used: {}", flag, reason ? reason : "it holds no PEM data");
}

struct FlagNames {
  std::string_view certificate;
  std::string_view key;
  std::string_view authorities;
};

FlagNames FlagsOf(PortKind port) {
  if (port == PortKind::kControl)
    return {"--control-tls-cert", "--control-tls-key", "--control-tls-ca"};
  return {"--ssl-certfile", "--ssl-keyfile", "--ssl-ca-certs"};
}

// gRPC's clients hang up unless the handshake names HTTP/2.
int ChooseHttp2(SSL* /*session*/, const unsigned char** chosen, unsigned char* chosen_size,
                const unsigned char* offered, unsigned offered_size, void* /*data*/) {
  static constexpr unsigned char kOurs[] = {2, 'h', '2'};
  const int outcome = SSL_select_next_proto(const_cast<unsigned char**>(chosen), chosen_size, kOurs,
                                            sizeof(kOurs), offered, offered_size);
  return outcome == OPENSSL_NPN_NEGOTIATED ? SSL_TLSEXT_ERR_OK : SSL_TLSEXT_ERR_NOACK;
}

absl::Status SetIdentity(const TlsIdentity& identity, const FlagNames& flags, SSL_CTX* context) {
  const auto chain = CertificatesIn(identity.certificate);
  bool accepted = !chain.empty() && SSL_CTX_use_certificate(context, chain.front().get()) == 1;
  for (size_t link = 1; accepted && link < chain.size(); ++link) {
    accepted = SSL_CTX_add1_chain_cert(context, chain[link].get()) == 1;
  }
  RETURN_IF_ERROR(Check(accepted, flags.certificate));
  const std::shared_ptr<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(InputOf(identity.key).get(), nullptr, NoPassword, nullptr),
      EVP_PKEY_free);
  return Check(key && SSL_CTX_use_PrivateKey(context, key.get()) == 1 &&
                   SSL_CTX_check_private_key(context) == 1,
               flags.key);
}

absl::Status SetClientVerification(const ListenerTls& tls, const FlagNames& flags,
                                   SSL_CTX* context) {
  if (tls.client_certificate == ListenerTls::ClientCertificate::kNotAsked) return absl::OkStatus();
  const auto authorities = CertificatesIn(tls.identity.authorities);
  bool accepted = !authorities.empty();
  for (const std::shared_ptr<X509>& authority : authorities) {
    accepted &= X509_STORE_add_cert(SSL_CTX_get_cert_store(context), authority.get()) == 1;
  }
  const bool required = tls.client_certificate == ListenerTls::ClientCertificate::kRequired;
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | (required ? SSL_VERIFY_FAIL_IF_NO_PEER_CERT : 0),
                     nullptr);
  // Without a name for its sessions, OpenSSL fails a verified client that tries to resume one.
  constexpr unsigned char kName[] = "conclave";
  SSL_CTX_set_session_id_context(context, kName, sizeof(kName));
  return Check(accepted, flags.authorities);
}

}  // namespace

std::unique_ptr<Transport> MakePlainTransport(int socket) {
  return std::make_unique<PlainTransport>(socket);
}

absl::StatusOr<TransportFactory> MakeTransportFactory(const std::optional<ListenerTls>& tls,
                                                      PortKind port) {
  if (!tls) return TransportFactory(MakePlainTransport);
  const std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  CONCLAVE_CHECK(context != nullptr);
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  SSL_CTX_set_options(context.get(), SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_mode(context.get(), SSL_MODE_ENABLE_PARTIAL_WRITE |
                                      SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                      SSL_MODE_RELEASE_BUFFERS);
  if (port != PortKind::kHttp) SSL_CTX_set_alpn_select_cb(context.get(), ChooseHttp2, nullptr);
  RETURN_IF_ERROR(SetIdentity(tls->identity, FlagsOf(port), context.get()));
  RETURN_IF_ERROR(SetClientVerification(*tls, FlagsOf(port), context.get()));
  return TransportFactory(
      [context](int socket) { return std::make_unique<TlsTransport>(context.get(), socket); });
}

}  // namespace conclave::net
