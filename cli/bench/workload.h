// The prompts and arrival times of a benchmark, which follow from its flags alone.
#pragma once

#include <random>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cli/bench/traffic.h"
#include "cli/flags/bench_flags.h"

namespace conclave::cli {

// A prompt is this and then words, each after a space. Tokenizers split at spaces before they
// merge, so its length is the sum of its parts'.
inline constexpr std::string_view kPromptOpening = "A";

std::vector<std::string> PromptWords();

// In tokens.
struct WordCosts {
  int opening = 1;         // with whatever the tokenizer adds to a text
  std::vector<int> words;  // for each of PromptWords, and all above 0
};

struct Prompt {
  std::string text;
  int tokens = 0;
  int max_output_tokens = 0;
};

class Workload {
 public:
  Workload(const BenchFlags& flags, WordCosts costs);

  // Any index gives a prompt, and the same one each time.
  Prompt PromptAt(int index) const;

 private:
  void Extend(Prompt& prompt, int tokens, std::mt19937_64& random) const;

  const BenchFlags& flags_;
  const std::vector<std::string> words_ = PromptWords();
  const WordCosts costs_;
  Prompt prefix_;
};

// A workload's prompts, from one of them on. The references must outlive it.
class RandomTraffic final : public Traffic {
 public:
  RandomTraffic(const BenchFlags& flags, std::string model, const Workload& workload, int first)
      : flags_(flags), model_(std::move(model)), workload_(workload), next_(first) {}

  Request Next() override;

 private:
  const BenchFlags& flags_;
  const std::string model_;
  const Workload& workload_;
  int next_;
};

class Arrivals {
 public:
  // `flags` must outlive it.
  explicit Arrivals(const BenchFlags& flags);
  // The seconds from one request to the next.
  double NextGap();

 private:
  const BenchFlags& flags_;
  std::mt19937_64 random_;
};

}  // namespace conclave::cli
