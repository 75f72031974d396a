#include "frontend/front_end.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include <spdlog/spdlog.h>

#include "base/digest.h"
#include "base/printable.h"
#include "frontend/api/field_error.h"
#include "frontend/api/request_work.h"
#include "frontend/requests/prepare.h"
#include "frontend/requests/rendering.h"
#include "frontend/requests/reply_form.h"
#include "frontend/requests/tokenizing.h"
#include "grammar/constraint.h"
#include "net/bearer.h"
#include "net/client_limits.h"
#include "net/trace_context.h"

namespace conclave::frontend {
namespace {

constexpr size_t kMaxSaltBytes = 1024;

using Generations = std::vector<std::unique_ptr<Generation>>;

// Routing and copying a large call's choices takes long, so others get a turn after each slice.
void StartInSlices(CallTable& calls, net::EventLoop& loop, RequestId id,
                   const std::shared_ptr<Generations>& all, size_t next = 0) {
  Generations slice;
  for (size_t bytes = 0; next < all->size() && bytes < net::kMostBytesOnTheLoop; ++next) {
    bytes += slice.emplace_back(std::move((*all)[next]))->submit_bytes();
  }
  calls.Start(id, std::move(slice));
  if (next == all->size()) return;
  loop.Post([&calls, &loop, id, all, next] { StartInSlices(calls, loop, id, all, next); });
}

net::EventLoop::Lane LaneFor(const v1::GenerateRequest& request) {
  return NeedsGrammar(request) ? net::EventLoop::Lane::kSlow : net::EventLoop::Lane::kUsual;
}

absl::StatusOr<Generations> PrepareGenerations(const v1::GenerateRequest& request,
                                               const std::string& cache_scope,
                                               const ServedModel& model, int max_model_len,
                                               std::optional<BlockShape> blocks) {
  ASSIGN_OR_RETURN(std::vector<Choice> choices, Prepare(request, model, max_model_len));
  Generations generations;
  SharedList<int32_t> prompt;
  SharedList<BlockId> prompt_blocks;
  for (Choice& choice : choices) {
    // The choices of a prompt share its tokens.
    if (blocks && choice.prompt.begin() != prompt.begin()) {
      prompt = choice.prompt;
      prompt_blocks = IdsOfBlocks(cache_scope, prompt, *blocks);
    }
    choice.cache_scope = cache_scope;
    choice.prompt_blocks = prompt_blocks;
    generations.push_back(std::make_unique<Generation>(std::move(choice), *model.tokenizer));
  }
  return generations;
}

}  // namespace

FrontEnd::FrontEnd(const FrontEndOptions& options, const control::EngineSettings& engine,
                   const ServedModel& model, const Ranks& ranks, ClusterStatus& cluster,
                   net::EventLoop& loop)
    : options_(options),
      engine_(engine),
      model_(model),
      ranks_(ranks),
      cluster_(cluster),
      loop_(loop),
      request_metrics_(options.model_names.front(), engine, model.description.max_positions),
      requests_(ranks, request_metrics_, Router(ranks.rank_count(), Router::Options::For(engine)),
                {.patience = options.recovery_timeout, .log_ends = options.log_requests}) {
  grammar::PrepareToConvertConstraints();
}

RequestId FrontEnd::Generate(ClientId client, Charged<v1::GenerateRequest> request,
                             ReplyHandler on_reply, std::function<void()> on_accepted) {
  const absl::StatusOr<CallShape> shape = Admit(request.value);
  const RequestId id = calls_.Open(request.value.request_id(), shape.value_or(CallShape()),
                                   std::move(on_reply), Clock::now());
  if (shape.ok()) {
    StartPreparing(id, client, std::move(request), std::move(on_accepted));
  } else {
    loop_.Post([this, id, refusal = shape.status()] { calls_.Refuse(id, refusal); });
  }
  return id;
}

void FrontEnd::Cancel(RequestId id) {
  if (auto entry = preparing_.extract(id)) entry.mapped().caller.request_stop();
  calls_.Cancel(id);
}

std::string FrontEnd::CacheScope(ClientId client, std::string_view salt) const {
  // The key's own digest has a fixed length, so no salt can pass one key off as another.
  Digest key(Digest::Algorithm::kSha256);
  if (!options_.api_keys.empty()) key.Add(options_.api_keys[static_cast<size_t>(client)]);
  Digest scope(Digest::Algorithm::kSha256);
  scope.Add(key.Finish());
  scope.Add(salt);
  return scope.Finish();
}

std::optional<BlockShape> FrontEnd::CachedBlocks() const {
  if (!engine_.prefix_caching()) return std::nullopt;
  return BlockShape{engine_.block_size(), model_.description.cache_lookahead()};
}

void FrontEnd::StartPreparing(RequestId id, ClientId client, Charged<v1::GenerateRequest> request,
                              std::function<void()> on_accepted) {
  // A rank may yet refuse a grammar, when it compiles it.
  if (NeedsGrammar(request.value)) on_accepted = nullptr;
  std::stop_source caller;
  const net::EventLoop::Terms terms{.bytes = request.memory.bytes(),
                                    .lane = LaneFor(request.value),
                                    .abandoned = caller.get_token()};
  preparing_.emplace(id, Preparing{std::move(caller), std::move(on_accepted)});
  const std::string scope = CacheScope(client, request.value.cache_salt());
  WorkOffLoop<Generations>(
      loop_, std::move(request.memory), terms,
      [this, scope, asked = std::move(request.value), limit = ranks_.max_model_len()] {
        return PrepareGenerations(asked, scope, model_, limit, CachedBlocks());
      },
      [this, id](absl::StatusOr<Generations> prepared) {
        const Preparing waiting = std::move(preparing_.extract(id).mapped());
        if (!prepared.ok()) return calls_.Refuse(id, prepared.status());
        if (waiting.on_accepted) waiting.on_accepted();
        StartInSlices(calls_, loop_, id, std::make_shared<Generations>(*std::move(prepared)));
      });
}

absl::Status FrontEnd::CheckModelName(const std::string& name) const {
  if (name.empty() || std::ranges::count(model_names(), name) > 0) return absl::OkStatus();
  return Blaming("model", NotFound("the model `{}` does not exist; this server has `{}`",
                                   Printable(name), Printable(model_names().front())));
}

absl::Status FrontEnd::CheckQueue(const CallShape& shape) const {
  const int limit = options_.max_queued_requests;
  if (requests_.queued_count() < limit) return absl::OkStatus();
  // A few calls of many choices have filled it, and calls take turns, so this one will not wait
  // long.
  if (shape.choices == 1 && calls_.size() < limit / 2) return absl::OkStatus();
  return ResourceExhausted("the queue has reached its limit of {} requests; try again later",
                           limit);
}

absl::StatusOr<CallShape> FrontEnd::Admit(const v1::GenerateRequest& request) const {
  RETURN_IF_ERROR(CheckModelName(request.model()));
  RETURN_IF_ERROR(cluster_.Admission());
  if (request.priority() != 0 &&
      engine_.scheduling().policy() == control::Scheduling::POLICY_FCFS) {
    return BadField("priority", "must be 0, since the server has --scheduling-policy fcfs");
  }
  if (request.cache_salt().size() > kMaxSaltBytes) {
    return BadField("cache_salt", "may have {} bytes, not {}", kMaxSaltBytes,
                    request.cache_salt().size());
  }
  ASSIGN_OR_RETURN(CallShape shape, ShapeOf(request));
  RETURN_IF_ERROR(CheckQueue(shape));
  shape.trace_id = net::TraceIdOf(request.traceparent());
  return shape;
}

template <typename Request, typename Reply>
void FrontEnd::AnswerOffLoop(Charged<Request> request, std::stop_token abandoned,
                             AnswerHandler<Reply> on_reply, net::EventLoop::Lane lane) {
  if (const absl::Status refusal = CheckModelName(request.value.model()); !refusal.ok()) {
    return loop_.Post([on_reply, refusal] { on_reply(refusal); });
  }
  auto answer = [this, asked = std::move(request.value),
                 limit = ranks_.max_model_len()]() -> absl::StatusOr<Charged<Reply>> {
    MemoryCharge memory = MemoryCharge::ForThisThread();
    ASSIGN_OR_RETURN(Reply reply, Answer(asked, model_, limit, memory));
    return Charged<Reply>{std::move(reply), std::move(memory)};
  };
  const net::EventLoop::Terms terms{
      .bytes = request.memory.bytes(), .lane = lane, .abandoned = std::move(abandoned)};
  WorkOffLoop<Charged<Reply>>(loop_, std::move(request.memory), terms, std::move(answer),
                              std::move(on_reply));
}

void FrontEnd::Tokenize(Charged<v1::TokenizeRequest> request, std::stop_token abandoned,
                        AnswerHandler<v1::TokenizeReply> on_reply) {
  AnswerOffLoop(std::move(request), std::move(abandoned), std::move(on_reply));
}

void FrontEnd::Detokenize(Charged<v1::DetokenizeRequest> request, std::stop_token abandoned,
                          AnswerHandler<v1::DetokenizeReply> on_reply) {
  AnswerOffLoop(std::move(request), std::move(abandoned), std::move(on_reply));
}

void FrontEnd::Render(Charged<v1::GenerateRequest> request, std::stop_token abandoned,
                      AnswerHandler<RenderedCall> on_reply) {
  const net::EventLoop::Lane lane = LaneFor(request.value);
  AnswerOffLoop(std::move(request), std::move(abandoned), std::move(on_reply), lane);
}

v1::TokenizerInfo FrontEnd::DescribeTokenizer() const {
  v1::TokenizerInfo info;
  for (const auto& [name, spelling] : model_.tokenizer_settings.special_tokens) {
    (*info.mutable_special_tokens())[name] = spelling;
  }
  if (model_.chat_format.ok() && model_.chat_format->source) {
    info.set_chat_template(*model_.chat_format->source);
  }
  info.set_vocabulary_size(model_.tokenizer->size());
  info.set_max_model_len(ranks_.max_model_len());
  return info;
}

ModelFacts FrontEnd::DescribeModel() const {
  return {.path = engine_.model(),
          .model_type = model_.model_type,
          .architectures = model_.architectures,
          .vocabulary_size = model_.vocabulary_size(),
          .end_tokens = model_.end_tokens,
          .start_token = model_.SpecialToken("bos_token"),
          .padding_token = model_.SpecialToken("pad_token"),
          .default_sampling = model_.defaults.sampling};
}

absl::StatusOr<ClientId> FrontEnd::Authorize(std::string_view authorization) const {
  if (const auto key = net::FindBorneKey(authorization, options_.api_keys)) {
    return static_cast<ClientId>(*key);
  }
  return Unauthenticated("the API key is missing or wrong; send it as `Authorization: Bearer KEY`");
}

v1::Cluster FrontEnd::DescribeCluster() const {
  v1::Cluster cluster = cluster_.Describe();
  cluster.set_model(model_names().front());
  cluster.set_serving(Health().ok());
  // In a long step or a hold-up, a rank reports nothing of what it is sent, and would look idle.
  for (v1::Rank& rank : *cluster.mutable_ranks()) {
    const int not_running = requests_.assigned_count(rank.rank()) - rank.running_requests();
    rank.set_waiting_requests(std::max(rank.waiting_requests(), not_running));
  }
  return cluster;
}

std::string FrontEnd::ScrapeMetrics() {
  request_metrics_.SetRequestMemory(memory_.used(), memory_.limit());
  const v1::Cluster cluster = DescribeCluster();
  const auto tokens_in = [&](CacheEvent::Medium medium) {
    return requests_.caches().CountBlocks(medium) * engine_.block_size();
  };
  return request_metrics_.Scrape(cluster, requests_.unassigned_count()) +
         request_metrics_.tiers().Scrape(tokens_in(CacheEvent::Medium::kHost),
                                         tokens_in(CacheEvent::Medium::kDisk)) +
         cluster_.ScrapeMetrics(cluster) + response_metrics_.Scrape();
}

void FrontEnd::LogActivity() {
  Activity activity = request_metrics_.Summarize(DescribeCluster(), requests_.unassigned_count());
  activity.shed = static_cast<double>(response_metrics_.shed());
  if (const auto line = activity_log_.NextLine(activity, Clock::now())) spdlog::info("{}", *line);
}

}  // namespace conclave::frontend
