#include "net/transport.h"

#include <sys/socket.h>

#include <cerrno>
#include <string>

#include <boost/asio/ssl/context.hpp>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include "base/status.h"

namespace conclave::net {
namespace {

namespace ssl = boost::asio::ssl;
using boost::asio::buffer;
using boost::system::error_code;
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

absl::Status Check(const error_code& error, std::string_view flag) {
  if (!error) return absl::OkStatus();
  return InvalidArgument("{} cannot be used: {}", flag, error.message());
}

absl::Status SetIdentity(const TlsIdentity& identity, const FlagNames& flags,
                         ssl::context& context) {
  error_code error;
  context.use_certificate_chain(buffer(identity.certificate), error);
  RETURN_IF_ERROR(Check(error, flags.certificate));
  context.use_private_key(buffer(identity.key), ssl::context::pem, error);
  return Check(error, flags.key);
}

absl::Status SetClientVerification(const ListenerTls& tls, const FlagNames& flags,
                                   ssl::context& context) {
  if (tls.client_certificate == ListenerTls::ClientCertificate::kNotAsked) return absl::OkStatus();
  const bool required = tls.client_certificate == ListenerTls::ClientCertificate::kRequired;
  context.set_verify_mode(ssl::verify_peer | (required ? ssl::verify_fail_if_no_peer_cert : 0));
  // Without a name for its sessions, OpenSSL fails a verified client that tries to resume one.
  constexpr unsigned char kName[] = "conclave";
  SSL_CTX_set_session_id_context(context.native_handle(), kName, sizeof(kName));
  error_code error;
  context.add_certificate_authority(buffer(tls.identity.authorities), error);
  return Check(error, flags.authorities);
}

}  // namespace

std::unique_ptr<Transport> MakePlainTransport(int socket) {
  return std::make_unique<PlainTransport>(socket);
}

absl::StatusOr<TransportFactory> MakeTransportFactory(const std::optional<ListenerTls>& tls,
                                                      PortKind port) {
  if (!tls) return TransportFactory(MakePlainTransport);
  const auto context = std::make_shared<ssl::context>(ssl::context::tls_server);
  SSL_CTX* const native = context->native_handle();
  SSL_CTX_set_min_proto_version(native, TLS1_2_VERSION);
  SSL_CTX_set_options(native, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_mode(native, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                               SSL_MODE_RELEASE_BUFFERS);
  if (port != PortKind::kHttp) SSL_CTX_set_alpn_select_cb(native, ChooseHttp2, nullptr);
  RETURN_IF_ERROR(SetIdentity(tls->identity, FlagsOf(port), *context));
  RETURN_IF_ERROR(SetClientVerification(*tls, FlagsOf(port), *context));
  return TransportFactory([context](int socket) {
    return std::make_unique<TlsTransport>(context->native_handle(), socket);
  });
}

}  // namespace conclave::net
