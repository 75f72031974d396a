#include "frontend/requests/rendering.h"

#include "frontend/requests/prepare.h"

namespace conclave::frontend {

absl::StatusOr<RenderedCall> Answer(const v1::GenerateRequest& request, const ServedModel& model,
                                    int max_model_len, MemoryCharge& memory) {
  // In the message, and then in JSON.
  constexpr size_t kBytesOfARenderedToken = 24;
  constexpr size_t kBytesOfARenderedPrompt = 12 << 10;
  ASSIGN_OR_RETURN(const CallShape shape, ShapeOf(request));
  ASSIGN_OR_RETURN(const std::vector<Choice> choices, Prepare(request, model, max_model_len));
  RenderedCall call;
  for (size_t index = 0; index < choices.size(); index += shape.choices_per_prompt) {
    const Choice& choice = choices[index];
    RETURN_IF_ERROR(memory.Take(kBytesOfARenderedPrompt + request.model().size() +
                                choice.prompt.size() * kBytesOfARenderedToken));
    v1::GenerateRequest& rendered = call.prompts.emplace_back();
    rendered.mutable_tokens()->mutable_ids()->Add(choice.prompt.begin(), choice.prompt.end());
    rendered.set_request_id(request.request_id());
    rendered.set_model(request.model());
    rendered.set_cache_salt(request.cache_salt());
    rendered.set_priority(request.priority());
    const control::Decoding& settings = *choice.settings;
    v1::Sampling& sampling = *rendered.mutable_sampling();
    sampling.set_n(shape.choices_per_prompt);
    sampling.set_max_tokens(choice.decoding.max_tokens());
    sampling.set_temperature(settings.temperature());
    sampling.set_top_p(settings.top_p());
    sampling.set_top_k(settings.top_k());
    sampling.set_min_p(settings.min_p());
    sampling.set_repetition_penalty(settings.repetition_penalty());
    sampling.set_presence_penalty(settings.presence_penalty());
    sampling.set_frequency_penalty(settings.frequency_penalty());
  }
  return call;
}

}  // namespace conclave::frontend
