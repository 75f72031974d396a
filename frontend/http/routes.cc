#include "frontend/http/routes.h"

#include <algorithm>
#include <array>
#include <ctime>
#include <functional>
#include <optional>
#include <span>
#include <stop_token>
#include <utility>
#include <vector>

#include <curl/curl.h>
#include <fmt/format.h>

#include "base/printable.h"
#include "base/status.h"
#include "base/version.h"
#include "frontend/api/request_work.h"
#include "frontend/http/bodies.h"
#include "frontend/http/completion_response.h"
#include "frontend/http/json_writer.h"
#include "frontend/http/messages_request.h"
#include "frontend/http/messages_writer.h"
#include "frontend/http/openai_request.h"
#include "frontend/http/responses_request.h"
#include "text/detokenizer.h"

namespace conclave::frontend {
namespace {

using Responder = std::shared_ptr<net::HttpResponder>;

constexpr std::string_view kMetricsType = "text/plain; version=0.0.4; charset=utf-8";
constexpr std::string_view kModelPath = "/v1/models/";

using GenerationReader = absl::StatusOr<HttpGeneration> (*)(std::string_view body,
                                                            const CallContext& context);

absl::StatusOr<HttpGeneration> AsCompletion(std::string_view body, const CallContext& context) {
  return ParseOpenAiRequest(OpenAiRoute::kCompletions, body, context);
}
absl::StatusOr<HttpGeneration> AsChat(std::string_view body, const CallContext& context) {
  return ParseOpenAiRequest(OpenAiRoute::kChat, body, context);
}
// SageMaker has one route for both.
absl::StatusOr<HttpGeneration> AsEither(std::string_view body, const CallContext& context) {
  return ParseOpenAiRequest(std::nullopt, body, context);
}

bool IsAnthropics(std::string_view path) { return path.starts_with("/v1/messages"); }

void RespondWithError(const absl::Status& error, net::HttpResponder& responder,
                      std::string_view path = {}) {
  responder.Respond(HttpStatusOf(error), kJsonType,
                    IsAnthropics(path) ? MessagesErrorBody(error) : ErrorBody(error));
}

std::string CountBody(const v1::TokenizeReply& reply) {
  return JsonWriter()
      .BeginObject()
      .Field("input_tokens", reply.token_ids_size())
      .EndObject()
      .Take();
}

std::string RenderedChatBody(const RenderedCall& call) { return BodyOf(call.prompts.front()); }

std::string RenderedBatchBody(const RenderedCall& call) {
  JsonWriter json;
  json.BeginList();
  for (const v1::GenerateRequest& prompt : call.prompts) json.Literal(BodyOf(prompt));
  return json.EndList().Take();
}

std::string Unescaped(const std::string& path) {
  int size = 0;
  const std::unique_ptr<char, void (*)(void*)> text(
      curl_easy_unescape(nullptr, path.c_str(), 0, &size), curl_free);
  return {text.get(), static_cast<size_t>(size)};
}

// Is set if the client leaves. This takes the responder's OnAbandoned.
std::stop_token DepartureOf(net::HttpResponder& responder) {
  const std::stop_source left;
  responder.OnAbandoned([source = left]() mutable { source.request_stop(); });
  return left.get_token();
}

size_t BytesOfParsed(const auto& message) { return BytesOfMessage(message); }
size_t BytesOfParsed(const HttpGeneration& parsed) {
  return BytesOfMessage(parsed.request) + parsed.writer_bytes;
}

class Routes final : public net::HttpHandler {
 public:
  Routes(Inference& inference, ResponseMetrics& metrics, net::EventLoop& loop)
      : inference_(inference), metrics_(metrics), loop_(loop) {
    for (const Route& route : All()) {
      if (route.method == "POST" && route.needs_key) metrics_.ExpectHttp(route.path);
    }
  }

  std::optional<net::HttpRefusal> Screen(const net::HttpRequest& request) const override {
    const Route* route = Find(request);
    if (route == nullptr) return ExplainMiss(request.path);
    if (!route->needs_key) return std::nullopt;
    const absl::Status refusal = ClientOf(request).status();
    if (refusal.ok()) return std::nullopt;
    return net::HttpRefusal{HttpStatusOf(refusal), std::string(Message(refusal))};
  }

  // A route that is open to all must not let them spend the budget for bodies.
  bool ReadsBody(const net::HttpRequest& request) const override {
    const Route* route = Find(request);
    return route != nullptr && route->method == "POST" && route->needs_key;
  }

  MemoryBudget memory() const override { return inference_.memory(); }

  bool IsUnguarded(const net::HttpRequest& request) const override {
    const Route* route = Find(request);
    return route != nullptr && route->needs_key && inference_.Authorize("").ok();
  }

  void Handle(net::HttpRequest request, const Responder& responder) override {
    (this->*Find(request)->answer)(request, responder);
  }

  void Refuse(std::string_view route, int status, std::string_view reason,
              net::HttpResponder& responder) override {
    responder.Respond(
        status, kJsonType,
        IsAnthropics(route) ? MessagesErrorBody(status, reason) : ErrorBody(status, reason));
  }

  // Empty for probes and scrapes, which are not counted, as in vLLM.
  std::string_view RouteOf(const net::HttpRequest& request) const override {
    for (const Route& route : All()) {
      if (!route.Covers(request.path)) continue;
      if (!route.needs_key || route.path.starts_with("/metrics")) return {};
      return route.path == kModelPath ? "/v1/models/{model}" : route.path;
    }
    return kNoRoute;
  }

  void OnEnded(const net::HttpEnding& ending) override {
    if (ending.route.empty()) return;
    metrics_.OnHttp(ending.route, ending.method, ending.status, ending.outcome);
  }

 private:
  struct Route {
    std::string_view method;
    std::string_view path;  // one that ends in a slash stands for all below it
    bool needs_key;
    void (Routes::*answer)(net::HttpRequest&, const Responder&);

    bool Covers(std::string_view asked) const {
      return path.ends_with('/') ? asked.starts_with(path) : asked == path;
    }
  };

  static std::span<const Route> All() {
    static constexpr std::array kRoutes = {
        Route{"POST", "/v1/completions", true, &Routes::Generate<AsCompletion>},
        Route{"POST", "/v1/chat/completions", true, &Routes::Generate<AsChat>},
        Route{"POST", "/v1/responses", true, &Routes::Generate<ParseResponsesRequest>},
        Route{"POST", "/v1/messages", true, &Routes::Generate<ParseMessagesRequest>},
        Route{"POST", "/invocations", true, &Routes::Generate<AsEither>},
        Route{"POST", "/v1/completions/render", true, &Routes::Render<AsCompletion>},
        Route{"POST", "/v1/chat/completions/render", true, &Routes::Render<AsChat>},
        Route{"POST", "/v1/responses/render", true, &Routes::Render<ParseResponsesRequest>},
        Route{"POST", "/v1/messages/render", true, &Routes::Render<ParseMessagesRequest>},
        Route{"POST", "/v1/messages/count_tokens", true, &Routes::CountTokens},
        Route{"POST", "/tokenize", true, &Routes::Tokenize},
        Route{"POST", "/detokenize", true, &Routes::Detokenize},
        Route{"GET", "/tokenizer_info", true, &Routes::DescribeTokenizer},
        Route{"GET", "/v1/models", true, &Routes::ListModels},
        Route{"GET", kModelPath, true, &Routes::DescribeModel},
        Route{"GET", "/cluster", true, &Routes::DescribeCluster},
        Route{"GET", "/health", false, &Routes::CheckHealth},
        Route{"GET", "/health_generate", false, &Routes::CheckHealth},
        Route{"GET", "/ready", false, &Routes::CheckHealth},
        Route{"GET", "/readyz", false, &Routes::CheckHealth},
        Route{"GET", "/ping", false, &Routes::CheckHealth},
        Route{"POST", "/ping", false, &Routes::CheckHealth},
        Route{"GET", "/live", false, &Routes::ShowLife},
        Route{"GET", "/load", false, &Routes::ShowLoad},
        Route{"GET", "/version", false, &Routes::ShowVersion},
        Route{"GET", "/metrics", false, &Routes::ShowMetrics},
        Route{"GET", "/metrics/experts", true, &Routes::ShowExpertMetrics}};
    return kRoutes;
  }

  // Null if there is none.
  static const Route* Find(const net::HttpRequest& request) {
    const std::string_view method =
        request.method == "HEAD" ? std::string_view("GET") : request.method;
    for (const Route& route : All()) {
      if (route.method == method && route.Covers(request.path)) return &route;
    }
    return nullptr;
  }

  static net::HttpRefusal ExplainMiss(const std::string& path) {
    std::vector<std::string_view> methods;
    for (const Route& route : All()) {
      if (route.Covers(path)) methods.push_back(route.method);
    }
    if (methods.empty()) {
      return {404,
              fmt::format("there is no route {}{}", Printable(path),
                          path.starts_with("/v1/responses/") ? ": no response is stored" : "")};
    }
    return {405, fmt::format("{} takes {}", Printable(path), fmt::join(methods, " or "))};
  }

  // Anthropic's clients send the key as X-Api-Key, and some send both headers.
  absl::StatusOr<ClientId> ClientOf(const net::HttpRequest& request) const {
    absl::StatusOr<ClientId> client = inference_.Authorize(request.authorization);
    return client.ok() ? client : inference_.Authorize("Bearer " + request.api_key);
  }

  // A body can be large, so `parse` reads it off the loop. `start` gets what that gives.
  template <typename Parsed>
  void Parse(net::HttpRequest& request, const Responder& responder,
             std::function<absl::StatusOr<Parsed>(std::string_view body)> parse,
             std::function<void(Charged<Parsed>)> start) {
    const net::EventLoop::Terms terms{.bytes = request.body.size(),
                                      .abandoned = DepartureOf(*responder)};
    WorkOffLoop<Charged<Parsed>>(
        loop_, std::move(request.memory), terms,
        [body = std::move(request.body),
         parse = std::move(parse)]() -> absl::StatusOr<Charged<Parsed>> {
          ASSIGN_OR_RETURN(Parsed parsed, parse(body));
          MemoryCharge memory = MemoryCharge::ForThisThread();
          memory.Set(BytesOfParsed(parsed));
          return Charged<Parsed>{std::move(parsed), std::move(memory)};
        },
        [responder, path = request.path,
         start = std::move(start)](absl::StatusOr<Charged<Parsed>> parsed) {
          parsed.ok() ? start(*std::move(parsed))
                      : RespondWithError(parsed.status(), *responder, path);
        });
  }

  // A reply can be large too, so its body is written off the loop, and it is freed there.
  template <typename Reply>
  AnswerHandler<Reply> Answering(const Responder& responder, std::string (*write)(const Reply&),
                                 const std::string& path = {}) {
    return [this, responder, write, path](absl::StatusOr<Charged<Reply>> reply) {
      if (!reply.ok()) return RespondWithError(reply.status(), *responder, path);
      const net::EventLoop::Terms terms{.bytes = reply->memory.bytes(),
                                        .abandoned = DepartureOf(*responder)};
      WorkOffLoop<std::string>(
          loop_, std::move(reply->memory), terms,
          [write, value = std::move(reply->value)]() mutable {
            return write(Reply(std::move(value)));
          },
          [responder, path](absl::StatusOr<std::string> body) {
            body.ok() ? responder->Respond(200, kJsonType, *std::move(body))
                      : RespondWithError(body.status(), *responder, path);
          });
    };
  }

  void ParseGeneration(GenerationReader read, net::HttpRequest& request, const Responder& responder,
                       std::function<void(Charged<HttpGeneration>)> start) {
    Parse<HttpGeneration>(
        request, responder,
        [read, context = CallContext{request.request_id, inference_.model_names().front()}](
            std::string_view body) { return read(body, context); },
        std::move(start));
  }

  template <GenerationReader kRead>
  void Generate(net::HttpRequest& request, const Responder& responder) {
    ParseGeneration(
        kRead, request, responder,
        [this, responder, client = *ClientOf(request),
         trace = text::ToValidUtf8(request.traceparent)](Charged<HttpGeneration> parsed) {
          parsed.value.request.set_traceparent(trace);
          Start(client, std::move(parsed), responder);
        });
  }

  void Start(ClientId client, Charged<HttpGeneration> parsed, const Responder& responder) {
    auto& [request, stream, writer, writer_bytes] = parsed.value;
    const auto response = std::make_shared<CompletionResponse>(
        std::move(writer), stream, responder, loop_, parsed.memory.Split(writer_bytes));
    const RequestId id =
        inference_.Generate(client, {std::move(request), std::move(parsed.memory)},
                            std::bind_front(&CompletionResponse::OnReply, response),
                            std::bind_front(&CompletionResponse::OnAccepted, response));
    response->Follow([this, id] { inference_.Cancel(id); });
  }

  template <GenerationReader kRead>
  void Render(net::HttpRequest& request, const Responder& responder) {
    ParseGeneration(kRead, request, responder,
                    [this, responder, path = request.path](Charged<HttpGeneration> parsed) {
                      const auto write =
                          parsed.value.request.has_chat() ? RenderedChatBody : RenderedBatchBody;
                      inference_.Render({std::move(parsed.value.request), std::move(parsed.memory)},
                                        DepartureOf(*responder), Answering(responder, write, path));
                    });
  }

  void CountTokens(net::HttpRequest& request, const Responder& responder) {
    Parse<v1::TokenizeRequest>(request, responder, &ParseCountTokensRequest,
                               [this, responder, path = request.path](auto parsed) {
                                 inference_.Tokenize(std::move(parsed), DepartureOf(*responder),
                                                     Answering(responder, CountBody, path));
                               });
  }

  void Tokenize(net::HttpRequest& request, const Responder& responder) {
    Parse<v1::TokenizeRequest>(
        request, responder, &ParseTokenizeRequest, [this, responder](auto parsed) {
          inference_.Tokenize(std::move(parsed), DepartureOf(*responder),
                              Answering<v1::TokenizeReply>(responder, BodyOf));
        });
  }

  void Detokenize(net::HttpRequest& request, const Responder& responder) {
    Parse<v1::DetokenizeRequest>(
        request, responder, &ParseDetokenizeRequest, [this, responder](auto parsed) {
          inference_.Detokenize(std::move(parsed), DepartureOf(*responder),
                                Answering<v1::DetokenizeReply>(responder, BodyOf));
        });
  }

  void DescribeTokenizer(net::HttpRequest& /*request*/, const Responder& responder) {
    responder->Respond(200, kJsonType, BodyOf(inference_.DescribeTokenizer()));
  }

  ModelCard Card() const {
    return {inference_.model_names().front(), inference_.DescribeCluster().max_model_len(),
            created_};
  }

  void ListModels(net::HttpRequest& /*request*/, const Responder& responder) {
    responder->Respond(200, kJsonType, ModelsBody(inference_.model_names(), Card()));
  }

  void DescribeModel(net::HttpRequest& request, const Responder& responder) {
    const std::string name = Unescaped(request.path.substr(kModelPath.size()));
    if (name.empty()) return ListModels(request, responder);
    if (std::ranges::count(inference_.model_names(), name) == 0) {
      return RespondWithError(NotFound("the model `{}` does not exist", Printable(name)),
                              *responder);
    }
    responder->Respond(200, kJsonType, ModelBody(name, Card()));
  }

  void ShowLoad(net::HttpRequest& /*request*/, const Responder& responder) {
    responder->Respond(200, kJsonType,
                       JsonWriter()
                           .BeginObject()
                           .Field("server_load", inference_.open_calls())
                           .EndObject()
                           .Take());
  }

  void DescribeCluster(net::HttpRequest& /*request*/, const Responder& responder) {
    responder->Respond(200, kJsonType, BodyOf(inference_.DescribeCluster()));
  }

  void CheckHealth(net::HttpRequest& /*request*/, const Responder& responder) {
    const absl::Status health = inference_.Health();
    health.ok() ? responder->Respond(200, "text/plain", "") : RespondWithError(health, *responder);
  }

  // An answer shows that the event loop turns. A restart would mend nothing else.
  void ShowLife(net::HttpRequest& /*request*/, const Responder& responder) {
    responder->Respond(200, "text/plain", "");
  }

  void ShowVersion(net::HttpRequest& /*request*/, const Responder& responder) {
    responder->Respond(200, kJsonType,
                       JsonWriter().BeginObject().Field("version", Version()).EndObject().Take());
  }

  void ShowMetrics(net::HttpRequest& /*request*/, const Responder& responder) {
    responder->Respond(200, kMetricsType, inference_.ScrapeMetrics());
  }

  // Counts by expert show what every client sends, so they are for the operator alone.
  void ShowExpertMetrics(net::HttpRequest& request, const Responder& responder) {
    if (*ClientOf(request) != kFirstClient) {
      return Refuse(request.path, 403, "/metrics/experts takes only the first of the API keys",
                    *responder);
    }
    responder->Respond(200, kMetricsType, inference_.ScrapeExpertMetrics());
  }

  Inference& inference_;
  ResponseMetrics& metrics_;
  net::EventLoop& loop_;
  const int64_t created_ = std::time(nullptr);
};

}  // namespace

std::unique_ptr<net::HttpHandler> MakeRoutes(Inference& inference, ResponseMetrics& metrics,
                                             net::EventLoop& loop) {
  return std::make_unique<Routes>(inference, metrics, loop);
}

}  // namespace conclave::frontend
