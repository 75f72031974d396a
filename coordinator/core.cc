#include "coordinator/core.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include <spdlog/spdlog.h>

#include "base/printable.h"
#include "checkpoint/digest.h"
#include "coordinator/bearer.h"
#include "coordinator/field_error.h"
#include "coordinator/random.h"
#include "coordinator/requests/prepare.h"
#include "coordinator/requests/reply_form.h"
#include "coordinator/requests/tokenizing.h"
#include "coordinator/vocabulary.h"

namespace conclave {
namespace {

constexpr size_t kMaxSaltBytes = 1024;

using Generations = std::vector<std::unique_ptr<Generation>>;

absl::StatusOr<Generations> PrepareGenerations(const v1::GenerateRequest& request,
                                               const std::string& cache_scope,
                                               const ServedModel& model, int max_model_len) {
  ASSIGN_OR_RETURN(std::vector<Choice> choices, Prepare(request, model, max_model_len));
  Generations generations;
  for (Choice& choice : choices) {
    choice.cache_scope = cache_scope;
    generations.push_back(std::make_unique<Generation>(std::move(choice), *model.tokenizer));
  }
  return generations;
}

}  // namespace

Core::Core(const CoordinatorOptions& options, const ServedModel& model, EventLoop& loop)
    : options_(options),
      model_(model),
      loop_(loop),
      membership_(
          model.description, options.engine, options.deadlines, options.rank_count, RandomBits(),
          GrammarVocabulary(*model.tokenizer, model.vocabulary_size(), model.marker_tokens)),
      request_metrics_(options.model_names.front(), options.engine,
                       model.description.max_positions),
      cluster_metrics_(options.model_names.front(), model.description, options.rank_count,
                       options.engine.expert_parallel_size(), request_metrics_,
                       /*hides_routing=*/!options.api_keys.empty()),
      requests_(membership_, request_metrics_,
                Router(options.rank_count,
                       options.engine.prefix_caching() ? options.engine.block_size() : 0),
                {.patience = options.recovery_timeout, .log_ends = options.log_requests}),
      keeper_(options, model.description.max_positions, membership_, requests_, cluster_metrics_) {
  request_metrics_.SetRequestMemory(0, options.request_memory_bytes);
}

RequestId Core::Generate(ClientId client, v1::GenerateRequest request, ReplyHandler on_reply,
                         std::function<void()> on_accepted) {
  const absl::StatusOr<CallShape> shape = Admit(request);
  const RequestId id = calls_.Open(request.request_id(), shape.value_or(CallShape()),
                                   std::move(on_reply), Clock::now());
  const absl::Status refusal =
      shape.ok() ? StartPreparing(id, client, std::move(request), std::move(on_accepted))
                 : shape.status();
  if (!refusal.ok()) loop_.Post([this, id, refusal] { calls_.Refuse(id, refusal); });
  return id;
}

void Core::Cancel(RequestId id) {
  if (auto entry = preparing_.extract(id)) entry.mapped().caller.request_stop();
  calls_.Cancel(id);
}

std::string Core::CacheScope(ClientId client, std::string_view salt) const {
  // The key's own digest has a fixed length, so no salt can pass one key off as another.
  Digest key(Digest::Algorithm::kSha256);
  if (!options_.api_keys.empty()) key.Add(options_.api_keys[static_cast<size_t>(client)]);
  Digest scope(Digest::Algorithm::kSha256);
  scope.Add(key.Finish());
  scope.Add(salt);
  return scope.Finish();
}

absl::Status Core::StartPreparing(RequestId id, ClientId client, v1::GenerateRequest request,
                                  std::function<void()> on_accepted) {
  const size_t bytes = request.SpaceUsedLong();
  const auto lane = NeedsGrammar(request) ? EventLoop::Lane::kSlow : EventLoop::Lane::kUsual;
  // A rank may yet refuse a grammar, when it compiles it.
  if (NeedsGrammar(request)) on_accepted = nullptr;
  const std::string scope = CacheScope(client, request.cache_salt());
  auto prepare = [this, id, scope, request = std::move(request),
                  limit = membership_.max_model_len()] {
    // Shared, because a task must be copyable.
    const auto prepared = std::make_shared<absl::StatusOr<Generations>>(
        PrepareGenerations(request, scope, model_, limit));
    return [this, id, prepared] {
      const Preparing waiting = std::move(preparing_.extract(id).mapped());
      if (!prepared->ok()) return calls_.Refuse(id, prepared->status());
      if (waiting.on_accepted) waiting.on_accepted();
      calls_.Start(id, std::move(**prepared));
    };
  };
  std::stop_source caller;
  RETURN_IF_ERROR(work_.Submit(bytes, caller.get_token(), std::move(prepare), lane));
  preparing_.emplace(id, Preparing{std::move(caller), std::move(on_accepted)});
  return absl::OkStatus();
}

absl::Status Core::CheckModelName(const std::string& name) const {
  if (name.empty() || std::ranges::count(model_names(), name) > 0) return absl::OkStatus();
  return Blaming("model", NotFound("the model `{}` does not exist; this server has `{}`",
                                   Printable(name), Printable(model_names().front())));
}

absl::StatusOr<CallShape> Core::Admit(const v1::GenerateRequest& request) const {
  RETURN_IF_ERROR(CheckModelName(request.model()));
  RETURN_IF_ERROR(keeper_.Admission());
  if (requests_.queued_count() >= options_.max_queued_requests) {
    return ResourceExhausted("the queue has reached its limit of {} requests; try again later",
                             options_.max_queued_requests);
  }
  if (request.priority() != 0 &&
      options_.engine.scheduling().policy() == control::Scheduling::POLICY_FCFS) {
    return BadField("priority", "must be 0, since the server has --scheduling-policy fcfs");
  }
  if (request.cache_salt().size() > kMaxSaltBytes) {
    return BadField("cache_salt", "may have {} bytes, not {}", kMaxSaltBytes,
                    request.cache_salt().size());
  }
  return ShapeOf(request);
}

template <typename Request, typename Reply>
void Core::AnswerOffLoop(Request request, std::stop_token abandoned,
                         AnswerHandler<Reply> on_reply) {
  const size_t bytes = request.SpaceUsedLong();
  absl::Status refusal = CheckModelName(request.model());
  auto answer = [this, request = std::move(request), on_reply,
                 limit = membership_.max_model_len()] {
    return [on_reply, reply = Answer(request, model_, limit)]() mutable {
      on_reply(std::move(reply));
    };
  };
  if (refusal.ok()) refusal = work_.Submit(bytes, std::move(abandoned), std::move(answer));
  if (!refusal.ok()) loop_.Post([on_reply, refusal] { on_reply(refusal); });
}

void Core::Tokenize(v1::TokenizeRequest request, std::stop_token abandoned,
                    AnswerHandler<v1::TokenizeReply> on_reply) {
  AnswerOffLoop(std::move(request), std::move(abandoned), std::move(on_reply));
}

void Core::Detokenize(v1::DetokenizeRequest request, std::stop_token abandoned,
                      AnswerHandler<v1::DetokenizeReply> on_reply) {
  AnswerOffLoop(std::move(request), std::move(abandoned), std::move(on_reply));
}

v1::TokenizerInfo Core::DescribeTokenizer() const {
  v1::TokenizerInfo info;
  for (const auto& [name, spelling] : model_.tokenizer_settings.special_tokens) {
    (*info.mutable_special_tokens())[name] = spelling;
  }
  if (model_.chat_format.ok() && model_.chat_format->source) {
    info.set_chat_template(*model_.chat_format->source);
  }
  info.set_vocabulary_size(model_.tokenizer->size());
  info.set_max_model_len(membership_.max_model_len());
  return info;
}

ModelFacts Core::DescribeModel() const {
  return {.path = options_.engine.model(),
          .model_type = model_.model_type,
          .architectures = model_.architectures,
          .vocabulary_size = model_.vocabulary_size(),
          .end_tokens = model_.end_tokens,
          .start_token = model_.SpecialToken("bos_token"),
          .padding_token = model_.SpecialToken("pad_token"),
          .default_sampling = model_.defaults.sampling};
}

absl::StatusOr<ClientId> Core::Authorize(std::string_view authorization) const {
  if (const auto key = FindBorneKey(authorization, options_.api_keys)) {
    return static_cast<ClientId>(*key);
  }
  return Unauthenticated("the API key is missing or wrong; send it as `Authorization: Bearer KEY`");
}

v1::Cluster Core::DescribeCluster() const {
  v1::Cluster cluster = membership_.Describe();
  cluster.set_model(model_names().front());
  cluster.set_serving(Health().ok());
  return cluster;
}

std::string Core::ScrapeMetrics() {
  const v1::Cluster cluster = DescribeCluster();
  return request_metrics_.Scrape(cluster, requests_.unassigned_count()) +
         cluster_metrics_.Scrape(cluster, Clock::now()) + response_metrics_.Scrape();
}

void Core::LogActivity() {
  Activity activity = request_metrics_.Summarize(DescribeCluster(), requests_.unassigned_count());
  activity.shed = static_cast<double>(response_metrics_.shed());
  if (const auto line = activity_log_.NextLine(activity, Clock::now())) spdlog::info("{}", *line);
}

}  // namespace conclave
