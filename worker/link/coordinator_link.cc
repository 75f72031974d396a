#include "worker/link/coordinator_link.h"

#include <thread>
#include <utility>

#include <grpcpp/create_channel.h>
#include <spdlog/spdlog.h>

#include "base/printable.h"
#include "conclave/control/control.grpc.pb.h"
#include "worker/link/outbox.h"

namespace conclave::worker {
namespace {

std::shared_ptr<grpc::ChannelCredentials> ChannelCredentialsOf(
    const std::optional<TlsIdentity>& tls) {
  if (!tls) return grpc::InsecureChannelCredentials();
  return grpc::SslCredentials({tls->authorities, tls->key, tls->certificate});
}

std::shared_ptr<grpc::Channel> Connect(const std::string& address,
                                       const ControlCredentials& credentials) {
  grpc::ChannelArguments arguments;
  if (!credentials.server_name.empty()) arguments.SetSslTargetNameOverride(credentials.server_name);
  // A name may come to stand for a new coordinator, and gRPC would keep the old one for 30 seconds.
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  // Otherwise a dial that went unanswered is given 20 seconds.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 3000);
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // Without pings, a coordinator whose machine vanished would never be noticed.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 10000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  auto channel =
      grpc::CreateCustomChannel(address, ChannelCredentialsOf(credentials.tls), arguments);

  for (std::chrono::seconds patience(2);
       !channel->WaitForConnected(std::chrono::system_clock::now() + patience);
       patience = std::chrono::seconds(60)) {
    spdlog::info(
        "waiting for the coordinator at {}, which must be its --control-port, {}",
        Printable(address),
        credentials.tls ? "with TLS and certificates that each side trusts" : "without TLS");
  }
  return channel;
}

grpc::ClientContext* WithToken(grpc::ClientContext& context, const std::string& token) {
  if (!token.empty()) context.AddMetadata("authorization", "Bearer " + token);
  return &context;
}

class GrpcLink final : public CoordinatorLink {
 public:
  GrpcLink(const std::string& address, const ControlCredentials& credentials, Inbox& inbox)
      : stub_(control::Control::NewStub(Connect(address, credentials))),
        stream_(stub_->Join(WithToken(context_, credentials.token))),
        reader_([this, &inbox] { Read(inbox); }),
        writer_([this] { Write(); }) {}

  void Send(control::WorkerMessage message) override { outbox_.Push(std::move(message)); }

  absl::Status Close() override {
    outbox_.Close();
    writer_.join();
    reader_.join();
    const grpc::Status status = stream_->Finish();
    return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }

 private:
  void Read(Inbox& inbox) {
    for (control::CoordinatorMessage message; stream_->Read(&message); message = {}) {
      inbox.Push(std::move(message));
    }
    inbox.Close();
  }

  void Write() {
    // A failure ends the stream, which the reader reports.
    while (const auto message = outbox_.Pop()) stream_->Write(*message);
    stream_->WritesDone();
  }

  Outbox outbox_;
  grpc::ClientContext context_;
  std::unique_ptr<control::Control::Stub> stub_;
  std::unique_ptr<grpc::ClientReaderWriter<control::WorkerMessage, control::CoordinatorMessage>>
      stream_;
  std::thread reader_;
  std::thread writer_;
};

}  // namespace

std::unique_ptr<CoordinatorLink> DialCoordinator(const std::string& address,
                                                 const ControlCredentials& credentials,
                                                 Inbox& inbox) {
  return std::make_unique<GrpcLink>(address, credentials, inbox);
}

}  // namespace conclave::worker
