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
#include "frontend/http/openai_request.h"

namespace conclave::frontend {
namespace {

using Responder = std::shared_ptr<net::HttpResponder>;

constexpr std::string_view kMetricsType = "text/plain; version=0.0.4; charset=utf-8";
constexpr std::string_view kModelPath = "/v1/models/";

void RespondWithError(const absl::Status& error, net::HttpResponder& responder) {
  responder.Respond(HttpStatusOf(error), kJsonType, ErrorBody(error));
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
size_t BytesOfParsed(const OpenAiRequest& request) { return BytesOfMessage(request.generate); }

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
    const absl::Status refusal = inference_.Authorize(request.authorization).status();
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

  void Refuse(int status, std::string_view reason, net::HttpResponder& responder) override {
    responder.Respond(status, kJsonType, ErrorBody(status, reason));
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
        Route{"POST", "/v1/completions", true, &Routes::Generate<OpenAiRoute::kCompletions>},
        Route{"POST", "/v1/chat/completions", true, &Routes::Generate<OpenAiRoute::kChat>},
        Route{"POST", "/invocations", true, &Routes::Invoke},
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
    if (methods.empty()) return {404, fmt::format("there is no route {}", Printable(path))};
    return {405, fmt::format("{} takes {}", Printable(path), fmt::join(methods, " or "))};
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
        [responder, start = std::move(start)](absl::StatusOr<Charged<Parsed>> parsed) {
          parsed.ok() ? start(*std::move(parsed)) : RespondWithError(parsed.status(), *responder);
        });
  }

  // A reply can be large too, so its body is written off the loop, and it is freed there.
  template <typename Reply>
  AnswerHandler<Reply> Answering(const Responder& responder) {
    return [this, responder](absl::StatusOr<Charged<Reply>> reply) {
      if (!reply.ok()) return RespondWithError(reply.status(), *responder);
      const net::EventLoop::Terms terms{.bytes = reply->memory.bytes(),
                                        .abandoned = DepartureOf(*responder)};
      WorkOffLoop<std::string>(
          loop_, std::move(reply->memory), terms,
          [value = std::move(reply->value)]() mutable { return BodyOf(Reply(std::move(value))); },
          [responder](absl::StatusOr<std::string> body) {
            body.ok() ? responder->Respond(200, kJsonType, *std::move(body))
                      : RespondWithError(body.status(), *responder);
          });
    };
  }

  template <OpenAiRoute kRoute>
  void Generate(net::HttpRequest& request, const Responder& responder) {
    GenerateAs(kRoute, request, responder);
  }

  // SageMaker's one route for both.
  void Invoke(net::HttpRequest& request, const Responder& responder) {
    GenerateAs(std::nullopt, request, responder);
  }

  void GenerateAs(std::optional<OpenAiRoute> route, net::HttpRequest& request,
                  const Responder& responder) {
    const ClientId client = *inference_.Authorize(request.authorization);
    Parse<OpenAiRequest>(
        request, responder,
        [route, id = request.request_id](std::string_view body) {
          return ParseOpenAiRequest(route, body, id);
        },
        [this, client, responder](Charged<OpenAiRequest> parsed) {
          Start(client, std::move(parsed), responder);
        });
  }

  void Start(ClientId client, Charged<OpenAiRequest> request, const Responder& responder) {
    const auto response =
        std::make_shared<CompletionResponse>(request.value, inference_.model_names().front(),
                                             responder, loop_, request.memory.Another());
    const RequestId id =
        inference_.Generate(client, {std::move(request.value.generate), std::move(request.memory)},
                            std::bind_front(&CompletionResponse::OnReply, response),
                            std::bind_front(&CompletionResponse::OnAccepted, response));
    response->Follow([this, id] { inference_.Cancel(id); });
  }

  void Tokenize(net::HttpRequest& request, const Responder& responder) {
    Parse<v1::TokenizeRequest>(request, responder, &ParseTokenizeRequest,
                               [this, responder](auto parsed) {
                                 inference_.Tokenize(std::move(parsed), DepartureOf(*responder),
                                                     Answering<v1::TokenizeReply>(responder));
                               });
  }

  void Detokenize(net::HttpRequest& request, const Responder& responder) {
    Parse<v1::DetokenizeRequest>(request, responder, &ParseDetokenizeRequest,
                                 [this, responder](auto parsed) {
                                   inference_.Detokenize(std::move(parsed), DepartureOf(*responder),
                                                         Answering<v1::DetokenizeReply>(responder));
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
    if (*inference_.Authorize(request.authorization) != kFirstClient) {
      return Refuse(403, "/metrics/experts takes only the first of the API keys", *responder);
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
