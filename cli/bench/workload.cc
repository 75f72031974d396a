#include "cli/bench/workload.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <absl/strings/str_split.h>

#include "cli/bench/openai_protocol.h"

namespace conclave::cli {
namespace {

// Common enough to be one token in most vocabularies. The letters fill the last gaps in small ones.
constexpr const char* kWords =
    "a b c d e f o s t w the of and to in is it on as at by or if we you not but all can one "
    "time year day week night morning world country city house room door road river sea island "
    "water fire air earth light sound color stone glass metal paper wood tree garden field farm "
    "people family friend child mother father king doctor teacher student worker army church "
    "school market money price trade bank law court power war peace history music story book "
    "letter word name number line point circle table picture game team question answer reason "
    "idea mind heart hand head eye face body blood food bread milk fish horse dog cat bird ship "
    "train car engine machine system program data function value class file network server energy "
    "force matter space star sun moon weather rain snow wind summer winter north south go come "
    "make take give find think know see hear say tell ask read write learn build break open close "
    "run walk move turn keep hold bring send buy sell pay win play work live grow change begin "
    "stop return follow measure count good bad new old great small large long short high low "
    "early late young strong free full simple hard clear dark cold warm red green blue white "
    "black first last next often never again here there under over between before after because";

enum class Stream : uint32_t { kPrefix, kPrompt, kArrivals };

std::mt19937_64 RandomFor(uint32_t seed, Stream stream, int index = 0) {
  std::seed_seq sequence = {seed, static_cast<uint32_t>(stream), static_cast<uint32_t>(index)};
  return std::mt19937_64(sequence);
}

int LengthAround(int mean, double ratio, std::mt19937_64& random) {
  const int least = std::max(1, static_cast<int>(std::floor(mean * (1 - ratio))));
  const int most = static_cast<int>(std::ceil(mean * (1 + ratio)));
  return least + static_cast<int>(random() % (most - least + 1));
}

}  // namespace

std::vector<std::string> PromptWords() { return absl::StrSplit(kWords, ' '); }

Workload::Workload(const BenchFlags& flags, WordCosts costs)
    : flags_(flags),
      costs_(std::move(costs)),
      prefix_{.text = std::string(kPromptOpening), .tokens = costs_.opening} {
  std::mt19937_64 random = RandomFor(flags.seed, Stream::kPrefix);
  Extend(prefix_, flags.prefix_tokens, random);
}

Prompt Workload::PromptAt(int index) const {
  std::mt19937_64 random = RandomFor(flags_.seed, Stream::kPrompt, index);
  Prompt prompt = prefix_;
  prompt.max_output_tokens = LengthAround(flags_.output_tokens, flags_.range_ratio, random);
  const int own_tokens = LengthAround(flags_.input_tokens, flags_.range_ratio, random);
  Extend(prompt, flags_.prefix_tokens + own_tokens, random);
  return prompt;
}

Traffic::Request RandomTraffic::Next() {
  const Prompt prompt = workload_.PromptAt(next_++);
  return {.body = GenerationBody(flags_, model_, prompt.text, prompt.max_output_tokens),
          .expected = {.input_tokens = prompt.tokens, .asked_tokens = prompt.max_output_tokens}};
}

Arrivals::Arrivals(const BenchFlags& flags)
    : flags_(flags), random_(RandomFor(flags.seed, Stream::kArrivals)) {}

double Arrivals::NextGap() {
  if (std::isinf(flags_.request_rate)) return 0;
  if (std::isinf(flags_.burstiness)) return 1 / flags_.request_rate;
  // With a shape of 1 this is the exponential distribution of a Poisson process.
  return std::gamma_distribution(flags_.burstiness,
                                 1 / (flags_.request_rate * flags_.burstiness))(random_);
}

void Workload::Extend(Prompt& prompt, int tokens, std::mt19937_64& random) const {
  const int cheapest = std::ranges::min(costs_.words);
  while (prompt.tokens + cheapest <= tokens) {
    const size_t word = random() % words_.size();
    if (prompt.tokens + costs_.words[word] > tokens) continue;
    prompt.text += ' ';
    prompt.text += words_[word];
    prompt.tokens += costs_.words[word];
  }
}

}  // namespace conclave::cli
