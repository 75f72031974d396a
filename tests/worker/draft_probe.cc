// Shows what an MTP block or DSpark computes, which no API does. It serves each prompt in turn on
// one CPU rank in float32, and prints a line of JSON for each.
//
//   draft_probe FOLDER DEPTH STEP_TOKENS MAX_TOKENS TEMPERATURE TOKEN,TOKEN,... ...

#include <algorithm>
#include <sstream>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "base/status.h"
#include "worker/engine.h"
#include "worker/exchange/row_exchange.h"
#include "worker/speculation/drafter.h"

namespace conclave::worker {
namespace {

constexpr int kTopTokens = 5;

struct Observations {
  int cached = 0;
  int accepted = 0;
  std::vector<int32_t> tokens;
  std::vector<std::string> prompt;  // [position, the log-probability of the prompt's token there]
  std::vector<std::string> drafts;  // see RecordDraft
};

// Has the first pass score each token of the prompt, from the row two before it.
void ScorePrompt(const control::Submit& submit, const kernels::PlannedSequence& rows,
                 Scoring& scoring) {
  scoring.prompt_top = 0;
  for (int row = 0; row < rows.row_count; ++row) {
    if (rows.first_position + row + 2 >= submit.prompt_length()) break;
    scoring.prompt_rows.push_back(row);
    scoring.prompt_targets.push_back(submit.tokens(rows.first_position + row + 2));
  }
}

void RecordDraft(bool is_first, int position, const PassResult& result, Observations& seen) {
  std::vector<std::string> top;
  for (const kernels::TokenScore& score : std::span(result.sampled_scores).subspan(1)) {
    top.push_back(fmt::format("[{}, {}]", score.token, score.logprob));
  }
  seen.drafts.push_back(
      fmt::format(R"({{"is_first": {}, "position": {}, "token": {}, "top": [{}]}})", is_first,
                  position, result.sampled_tokens.front(), fmt::join(top, ", ")));
}

absl::Status Step(Engine& engine, const StepPlan& plan, const control::Submit& submit,
                  Observations& seen) {
  const std::unique_ptr<ExpertExchange> exchange = MakeLocalExchange();
  StepGraphs graphs(engine.backend(), *exchange, engine.max_step_tokens());
  StepHeader header{.token_count = std::ssize(plan.tokens), .drafting = plan.chains};
  header.shallow_count = plan.shallow_rows;
  const control::Speculation& speculation = engine.settings().speculation();
  const int depth = plan.chains > 0 ? speculation.depth() : 0;
  const kernels::PlannedSequence& rows = plan.sequences.front();
  std::vector<PassResult> passes(engine.runner().BeginStep(plan, depth, {&header, 1}));
  for (int number = 0; number < std::ssize(passes); ++number) {
    Scoring scoring{.drawn_top = kTopTokens};
    if (number == kernels::kFirstDraftPass && engine.model().has_mtp_block())
      ScorePrompt(submit, rows, scoring);
    RETURN_IF_ERROR(engine.runner().QueuePass(number, scoring, graphs, passes[number]));
  }
  int position = rows.first_position + 2;
  for (const PassResult& pass : passes) {
    for (const kernels::TokenScore& score : pass.prompt_scores) {
      seen.prompt.push_back(fmt::format("[{}, {}]", position++, score.logprob));
    }
  }
  engine.scheduler().Commit(
      passes.front(), MakeDrafts(speculation, depth, {plan, passes, engine.scheduler().planned()}));

  const control::Progress progress = engine.TakeReport()->progress(0);
  seen.cached += progress.cached_tokens();
  seen.accepted += progress.accepted();
  seen.tokens.insert(seen.tokens.end(), progress.tokens().begin(), progress.tokens().end());
  for (int draft = 0; draft < depth; ++draft) {
    RecordDraft(draft == 0, progress.position() + progress.tokens_size() + draft,
                passes[kernels::kFirstDraftPass + draft], seen);
  }
  return absl::OkStatus();
}

absl::Status Serve(Engine& engine, control::Submit submit, const std::string& prompt) {
  std::istringstream words(prompt);
  for (std::string word; std::getline(words, word, ',');) submit.add_tokens(std::stoi(word));
  submit.set_prompt_length(submit.tokens_size());
  engine.scheduler().Add(submit);
  Observations seen;
  while (std::ssize(seen.tokens) < submit.decoding().max_tokens()) {
    const StepPlan& plan = engine.scheduler().Plan();
    if (plan.empty()) return Internal("the request ended early");
    RETURN_IF_ERROR(Step(engine, plan, submit, seen));
  }
  fmt::print(R"({{"cached": {}, "accepted": {}, "tokens": [{}], "prompt": [{}], "drafts": [{}]}})"
             "\n",
             seen.cached, seen.accepted, fmt::join(seen.tokens, ", "), fmt::join(seen.prompt, ", "),
             fmt::join(seen.drafts, ", "));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Engine>> Load(const std::string& folder, int depth, int step_tokens,
                                             StepWatch& watch) {
  ASSIGN_OR_RETURN(std::unique_ptr<checkpoint::Checkpoint> checkpoint,
                   checkpoint::Checkpoint::Open(folder, {.prediction_block = true}));
  if (!checkpoint->model().has_prediction_block()) return NotFound("there is no block");
  Placement placement;
  for (const model::LayerSpec& layer : checkpoint->model().layers) {
    placement.emplace_back(layer.moe() != nullptr ? layer.moe()->experts : 0);
  }
  control::EngineSettings settings;
  settings.set_checkpoint_fingerprint(checkpoint->fingerprint());
  settings.set_cache_type("float32");
  settings.set_block_size(
      std::max(kernels::kPageTokenMultiple, LargestCompressionRatio(checkpoint->model())));
  settings.set_kv_cache_tokens(4096);
  settings.set_max_num_seqs(8);
  settings.set_max_num_batched_tokens(step_tokens);
  settings.set_prefix_caching(true);
  settings.set_expert_parallel_size(1);
  settings.mutable_speculation()->set_method(control::Speculation::METHOD_MTP);
  settings.mutable_speculation()->set_depth(depth);

  ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, MakeCpuBackend({.threads = 1}, {}));
  ASSIGN_OR_RETURN(std::unique_ptr<Engine> engine,
                   Engine::Load(settings, std::move(checkpoint), std::move(backend), watch));
  RETURN_IF_ERROR(engine->HoldExperts(placement, 0, [] { return false; }));
  return engine;
}

absl::Status Run(const std::vector<std::string>& arguments) {
  constexpr size_t kFirstPrompt = 5;
  if (arguments.size() <= kFirstPrompt) return InvalidArgument("too few arguments");
  StepWatch watch;
  ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine,
                   Load(arguments[0], std::stoi(arguments[1]), std::stoi(arguments[2]), watch));
  control::Submit submit;
  control::Decoding& decoding = *submit.mutable_decoding();
  decoding.set_max_tokens(std::stoi(arguments[3]));
  decoding.set_temperature(std::stof(arguments[4]));
  decoding.set_top_p(1);
  decoding.set_repetition_penalty(1);
  for (const std::string& prompt : std::span(arguments).subspan(kFirstPrompt)) {
    RETURN_IF_ERROR(Serve(*engine, submit, prompt));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace conclave::worker

int main(int argc, char** argv) {
  const absl::Status status = conclave::worker::Run({argv + 1, argv + argc});
  if (!status.ok()) fmt::print(stderr, "{}\n", conclave::Message(status));
  return status.ok() ? 0 : 1;
}
