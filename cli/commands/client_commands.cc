// `chat` and `status`: gRPC clients of a running server.

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <iostream>
#include <memory>

#include <grpcpp/create_channel.h>

#include "base/printable.h"
#include "base/status.h"
#include "cli/commands/commands.h"
#include "cli/flags/credentials.h"
#include "conclave/v1/inference.grpc.pb.h"
#include "text/detokenizer.h"

namespace conclave::cli {
namespace {

// Model output may hold terminal escapes. Only its line breaks and tabs are let through.
void PrintOutput(std::string_view text) {
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of("\n\t"), text.size());
    std::cout << Printable(text.substr(0, end), end) << text.substr(end, 1);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  std::cout.flush();
}

absl::StatusOr<std::shared_ptr<grpc::Channel>> Dial(const ClientFlags& flags) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  if (!flags.tls_server_name.empty()) arguments.SetSslTargetNameOverride(flags.tls_server_name);
  ASSIGN_OR_RETURN(const TlsIdentity tls, ReadSslFiles(flags.ssl));
  const bool secure = flags.tls || !tls.certificate.empty() || !tls.authorities.empty() ||
                      !flags.tls_server_name.empty();
  return grpc::CreateCustomChannel(
      flags.server,
      secure ? grpc::SslCredentials({tls.authorities, tls.key, tls.certificate})
             : grpc::InsecureChannelCredentials(),
      arguments);
}

class Client {
 public:
  Client(const ClientFlags& flags, const std::shared_ptr<grpc::Channel>& channel)
      : flags_(flags), stub_(v1::Inference::NewStub(channel)) {}

  absl::StatusOr<v1::Cluster> GetCluster() {
    grpc::ClientContext context;
    Authorize(context);
    context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(10));
    v1::Cluster cluster;
    RETURN_IF_ERROR(Explain(stub_->GetCluster(&context, {}, &cluster)));
    return cluster;
  }

  // Prints the answer as it comes, and returns it.
  absl::StatusOr<std::string> Ask(const v1::GenerateRequest& request) {
    grpc::ClientContext context;
    Authorize(context);
    const auto replies = stub_->Generate(&context, request);
    std::string answer;
    for (v1::GenerateReply reply; replies->Read(&reply);) {
      PrintOutput(reply.text());
      answer += reply.text();
      if (!std::cout) context.TryCancel();  // the pipe was closed
    }
    if (!answer.empty()) PrintOutput("\n");
    RETURN_IF_ERROR(Explain(replies->Finish()));
    return answer;
  }

 private:
  void Authorize(grpc::ClientContext& context) const {
    if (flags_.api_key) context.AddMetadata("authorization", "Bearer " + *flags_.api_key);
  }

  absl::Status Explain(const grpc::Status& status) const {
    return {static_cast<absl::StatusCode>(status.error_code()),
            fmt::format("{}: {}", Printable(flags_.server), Printable(status.error_message()))};
  }

  const ClientFlags& flags_;
  std::unique_ptr<v1::Inference::Stub> stub_;
};

void AddMessage(const char* role, std::string_view content, v1::GenerateRequest& request) {
  v1::ChatMessage& message = *request.mutable_chat()->add_messages();
  message.set_role(role);
  message.set_content(text::ToValidUtf8(content));
}

absl::Status Converse(Client& client, v1::GenerateRequest& request) {
  const bool interactive = isatty(STDIN_FILENO) != 0;
  ASSIGN_OR_RETURN(const v1::Cluster cluster, client.GetCluster());
  if (interactive) fmt::print("Chatting with {}. Ctrl-D ends.\n", Printable(cluster.model()));
  while (true) {
    if (interactive) PrintOutput("\n> ");
    std::string line;
    if (!std::getline(std::cin, line)) return absl::OkStatus();
    if (line.empty()) continue;
    AddMessage("user", line, request);
    const absl::StatusOr<std::string> answer = client.Ask(request);
    if (answer.ok()) {
      AddMessage("assistant", *answer, request);
    } else if (interactive) {
      // The conversation so far is worth keeping.
      fmt::print(stderr, "error: {}\n", Message(answer.status()));
      request.mutable_chat()->mutable_messages()->RemoveLast();
    } else {
      return answer.status();
    }
  }
}

}  // namespace

absl::Status RunChat(const ChatFlags& flags) {
  v1::GenerateRequest request;
  v1::Sampling& sampling = *request.mutable_sampling();
  if (flags.max_tokens) sampling.set_max_tokens(*flags.max_tokens);
  if (flags.temperature) sampling.set_temperature(*flags.temperature);
  if (flags.seed) sampling.set_seed(*flags.seed);
  if (flags.system_prompt) AddMessage("system", *flags.system_prompt, request);

  ASSIGN_OR_RETURN(const auto channel, Dial(flags.client));
  Client client(flags.client, channel);
  if (!flags.quick) return Converse(client, request);
  AddMessage("user", *flags.quick, request);
  return client.Ask(request).status();
}

absl::Status RunStatus(const ClientFlags& flags) {
  ASSIGN_OR_RETURN(const auto channel, Dial(flags));
  ASSIGN_OR_RETURN(const v1::Cluster cluster, Client(flags, channel).GetCluster());
  fmt::print("{}: {}, epoch {}, context of {} tokens\n\n", Printable(cluster.model()),
             cluster.serving() ? "serving" : "not serving", cluster.epoch(),
             cluster.max_model_len());
  static constexpr std::string_view kRow =
      "{:>4}  {:>5}  {:<10}  {:<6}  {:>9}  {:>16}  {:>7}  {:>7}  {:>7}  {}\n";
  fmt::print(kRow, "RANK", "GROUP", "STATE", "DEVICE", "EXPERTS", "CACHE", "RUNNING", "WAITING",
             "PID", "HOST");
  for (const v1::Rank& rank : cluster.ranks()) {
    fmt::print(kRow, rank.rank(), rank.group(), Printable(rank.state()), Printable(rank.device()),
               PrintableBytes(rank.expert_bytes()),
               fmt::format("{:.0f}% of {}", 100 * rank.kv_cache_usage(), rank.kv_cache_tokens()),
               rank.running_requests(), rank.waiting_requests(), rank.pid(),
               Printable(rank.host()));
  }
  return cluster.serving() ? absl::OkStatus() : Unavailable("the server cannot serve requests");
}

}  // namespace conclave::cli
