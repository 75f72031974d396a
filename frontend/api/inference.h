// The one request path, as the gRPC and HTTP APIs see it.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "base/memory_budget.h"
#include "conclave/v1/inference.pb.h"

namespace conclave::frontend {

using RequestId = uint64_t;
// Callers with one API key are one client, and so are all callers of a server without keys.
enum class ClientId : uint32_t {};
// Has the first key, if there is one.
inline constexpr ClientId kFirstClient{};

// Called for each reply until one has `total_usage`, or until there is an error, which ends every
// choice. The replies of different choices interleave, and each choice's last has a finish reason.
using ReplyHandler = std::function<void(absl::StatusOr<v1::GenerateReply>)>;

// Called once, unless the request is abandoned.
template <typename Reply>
using AnswerHandler = std::function<void(absl::StatusOr<Charged<Reply>>)>;

// What gateways ask of a model, besides what v1::Cluster says.
struct ModelFacts {
  std::string path;  // a folder or a Hugging Face name
  // These two are as config.json has them.
  std::string model_type;
  std::vector<std::string> architectures;
  int32_t vocabulary_size = 0;
  std::vector<int32_t> end_tokens;
  std::optional<int32_t> start_token;
  std::optional<int32_t> padding_token;
  v1::Sampling default_sampling;  // see SamplingDefaults
};

// For each prompt of a call: its tokens, and its sampling's distribution and length with the
// defaults filled in.
struct RenderedCall {
  std::vector<v1::GenerateRequest> prompts;
};

// Used on the event loop only.
class Inference {
 public:
  virtual ~Inference() = default;

  // What an API charges each request to, from its first byte to its last.
  virtual const MemoryBudget& memory() const = 0;

  // No handler is called before the method that takes it returns. `client` is from Authorize.
  // `on_accepted`, which may be null, is called if the request is known to have passed every check
  // before it has a reply.
  virtual RequestId Generate(ClientId client, Charged<v1::GenerateRequest> request,
                             ReplyHandler on_reply, std::function<void()> on_accepted) = 0;
  // Ends all of the call's choices, and its handler is not called again. Does nothing if the call
  // has ended. A handler may cancel its own call.
  virtual void Cancel(RequestId id) = 0;

  // The caller sets `abandoned` when its client has left.
  virtual void Tokenize(Charged<v1::TokenizeRequest> request, std::stop_token abandoned,
                        AnswerHandler<v1::TokenizeReply> on_reply) = 0;
  virtual void Detokenize(Charged<v1::DetokenizeRequest> request, std::stop_token abandoned,
                          AnswerHandler<v1::DetokenizeReply> on_reply) = 0;
  virtual void Render(Charged<v1::GenerateRequest> request, std::stop_token abandoned,
                      AnswerHandler<RenderedCall> on_reply) = 0;
  virtual v1::TokenizerInfo DescribeTokenizer() const = 0;
  virtual ModelFacts DescribeModel() const = 0;

  // Checks an Authorization header, which is empty if there was none, against the API keys.
  virtual absl::StatusOr<ClientId> Authorize(std::string_view authorization) const = 0;

  // OK when requests can be served, and otherwise why not.
  virtual absl::Status Health() const = 0;
  // `listener` is called after anything that may have changed that.
  virtual void WatchHealth(std::function<void()> listener) = 0;
  // The first is the one that replies and metrics use.
  virtual const std::vector<std::string>& model_names() const = 0;
  // How many calls of Generate have not ended.
  virtual int open_calls() const = 0;
  virtual v1::Cluster DescribeCluster() const = 0;
  virtual std::string ScrapeMetrics() = 0;
  // A series for each expert of each layer, which is too many for every scrape.
  virtual std::string ScrapeExpertMetrics() = 0;
};

}  // namespace conclave::frontend
