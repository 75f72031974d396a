#include "frontend/http/bodies.h"

#include <map>

#include "frontend/api/field_error.h"
#include "frontend/http/json_writer.h"

namespace conclave::frontend {
namespace {

std::string_view ErrorType(int http_status) {
  switch (http_status) {
    case 401:
      return "AuthenticationError";
    case 404:
      return "NotFoundError";
    case 429:
      return "RateLimitError";
    case 503:
      return "ServiceUnavailableError";
    default:
      return http_status < 500 ? "BadRequestError" : "InternalServerError";
  }
}

JsonWriter BeginError(int http_status, std::string_view message, std::string_view param) {
  JsonWriter json;
  json.BeginObject().Key("error").BeginObject();
  json.Field("message", message).Field("type", ErrorType(http_status));
  param.empty() ? json.Field("param", nullptr) : json.Field("param", param);
  return json;
}

void WriteRank(const v1::Rank& rank, JsonWriter& json) {
  json.BeginObject().Field("rank", rank.rank()).Field("group", rank.group());
  json.Field("host", rank.host()).Field("pid", rank.pid());
  json.Field("device", rank.device()).Field("state", rank.state());
  json.Key("experts").BeginList();
  for (const v1::Rank::LayerExperts& layer : rank.experts()) json.List(layer.ids());
  json.EndList().Field("expert_bytes", rank.expert_bytes());
  json.Field("kv_bytes_per_token", rank.kv_bytes_per_token());
  json.Field("kv_cache_tokens", rank.kv_cache_tokens());
  json.Field("kv_cache_usage", rank.kv_cache_usage());
  json.Field("running_requests", rank.running_requests());
  json.Field("waiting_requests", rank.waiting_requests()).EndObject();
}

}  // namespace

int HttpStatusOf(const absl::Status& error) {
  switch (error.code()) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kFailedPrecondition:
    case absl::StatusCode::kUnimplemented:
      return 400;
    case absl::StatusCode::kUnauthenticated:
      return 401;
    case absl::StatusCode::kNotFound:
      return 404;
    case absl::StatusCode::kResourceExhausted:
      return 429;
    case absl::StatusCode::kUnavailable:
      return 503;
    default:
      return 500;
  }
}

std::string ErrorBody(int http_status, std::string_view message) {
  return BeginError(http_status, message, {})
      .Field("code", http_status)
      .EndObject()
      .EndObject()
      .Take();
}

std::string ErrorBody(const absl::Status& error) { return ErrorBody(error, BlamedField(error)); }

std::string ErrorBody(const absl::Status& error, std::string_view param) {
  JsonWriter json = BeginError(HttpStatusOf(error), Message(error), param);
  // vLLM's code is the status, but LangChain knows an overflow only by OpenAI's.
  IsContextOverflow(error) ? json.Field("code", "context_length_exceeded")
                           : json.Field("code", HttpStatusOf(error));
  return json.EndObject().EndObject().Take();
}

std::string ModelBody(std::string_view name, const ModelCard& card) {
  JsonWriter json;
  json.BeginObject().Field("id", name).Field("object", "model").Field("created", card.created);
  json.Field("owned_by", "conclave").Field("root", card.root).Field("parent", nullptr);
  json.Field("max_model_len", card.max_model_len);
  return json.Key("permission").BeginList().EndList().EndObject().Take();
}

std::string ModelsBody(const std::vector<std::string>& names, const ModelCard& card) {
  JsonWriter json;
  json.BeginObject().Field("object", "list").Key("data").BeginList();
  for (const std::string& name : names) json.Literal(ModelBody(name, card));
  return json.EndList().EndObject().Take();
}

std::string BodyOf(const v1::Cluster& cluster) {
  JsonWriter json;
  json.BeginObject().Field("epoch", cluster.epoch()).Field("model", cluster.model());
  json.Field("max_model_len", cluster.max_model_len()).Field("serving", cluster.serving());
  json.Key("groups").BeginList();
  for (const v1::Group& group : cluster.groups()) {
    json.BeginObject().Field("group", group.group()).Field("ready", group.ready());
    json.Field("spare_ranks", group.spare_ranks()).EndObject();
  }
  json.EndList().Key("ranks").BeginList();
  for (const v1::Rank& rank : cluster.ranks()) WriteRank(rank, json);
  return json.EndList().EndObject().Take();
}

std::string BodyOf(const v1::TokenizeReply& reply) {
  JsonWriter json;
  json.BeginObject().Field("count", reply.token_ids_size());
  json.Field("max_model_len", reply.max_model_len()).Key("tokens").List(reply.token_ids());
  json.Key("token_strs");
  reply.token_strings().empty() ? json.Value(nullptr) : json.List(reply.token_strings());
  return json.EndObject().Take();
}

std::string BodyOf(const v1::DetokenizeReply& reply) {
  return JsonWriter().BeginObject().Field("prompt", reply.text()).EndObject().Take();
}

std::string BodyOf(const v1::TokenizerInfo& info) {
  JsonWriter json;
  json.BeginObject().Field("tokenizer_class", "PreTrainedTokenizerFast");
  const std::map<std::string, std::string> sorted(info.special_tokens().begin(),
                                                  info.special_tokens().end());
  for (const auto& [name, spelling] : sorted) json.Field(name, spelling);
  if (info.has_chat_template()) json.Field("chat_template", info.chat_template());
  json.Field("vocab_size", info.vocabulary_size()).Field("model_max_length", info.max_model_len());
  return json.EndObject().Take();
}

std::string BodyOf(const v1::GenerateRequest& rendered) {
  const v1::Sampling& sampling = rendered.sampling();
  JsonWriter json;
  const auto write_float = [&](std::string_view name, float value) {
    json.Key(name).Literal(fmt::format("{}", value));
  };
  json.BeginObject().Field("request_id", rendered.request_id());
  json.Key("token_ids").List(rendered.tokens().ids()).Field("features", nullptr);
  json.Field("model", rendered.model()).Field("priority", rendered.priority());
  if (!rendered.cache_salt().empty()) json.Field("cache_salt", rendered.cache_salt());
  json.Key("sampling_params").BeginObject().Field("n", sampling.n());
  json.Field("max_tokens", sampling.max_tokens()).Field("top_k", sampling.top_k());
  write_float("temperature", sampling.temperature());
  write_float("top_p", sampling.top_p());
  write_float("min_p", sampling.min_p());
  write_float("repetition_penalty", sampling.repetition_penalty());
  write_float("presence_penalty", sampling.presence_penalty());
  write_float("frequency_penalty", sampling.frequency_penalty());
  return json.EndObject().EndObject().Take();
}

}  // namespace conclave::frontend
