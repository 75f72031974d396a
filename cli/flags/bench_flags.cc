#include "cli/flags/bench_flags.h"

#include <cmath>
#include <cstdlib>

#include "cli/flags/flag_kinds.h"

namespace conclave::cli {
namespace {

constexpr int kLargestCount = 1 << 24;

std::string CheckAssignment(const std::string& text) {
  const size_t sign = text.find('=');
  const bool valid =
      sign > 0 && sign != std::string::npos && text.find_first_of("\r\n") == text.npos;
  return valid ? "" : "expected KEY=VALUE, on one line";
}

// Also refuses NaN, which CLI::Range lets through.
CLI::Validator Between(double least, double most, const char* expected) {
  return {[=](const std::string& text) {
            const double value = std::strtod(text.c_str(), nullptr);
            return value >= least && value <= most ? "" : std::string("expected ") + expected;
          },
          ""};
}

void AddBenchServerFlags(CLI::App& app, BenchFlags& flags) {
  app.add_option("--base-url", flags.base_url, "Such as https://example.com; or the next two");
  app.add_option("--host", flags.host)->capture_default_str();
  AddPort(app, "--port", flags.port, "");
  app.add_option("--backend", flags.backend, "Completions, or chat")
      ->check(CLI::IsMember({"openai", "vllm", "openai-chat"}))
      ->capture_default_str();
  app.add_option("--endpoint", flags.endpoint, "The path; by default the backend's");
  app.add_option("--model", flags.model, "By default, the first that the server lists");
  app.add_option("--served-model-name", flags.served_model_name, "Sent in place of --model");
  AddClientKey(app, flags.api_key, "OPENAI_API_KEY");
  AsList(app.add_option("--header", flags.headers, "NAME=VALUE"))->check(CheckAssignment);
  AddClientSslFlags(app, flags.ssl);
  app.add_flag("--insecure", flags.insecure, "Do not verify the server's certificate");
  app.add_option("--ready-check-timeout-sec", flags.ready_check_timeout_seconds,
                 "Wait this long for the server to serve")
      ->check(CLI::Range(0, kSecondsInADay).description(""));
  AddTimeout(app, "--request-timeout-sec", flags.request_timeout_seconds,
             "A request that takes longer fails");
}

void AddBenchLoadFlags(CLI::App& app, BenchFlags& flags) {
  const CLI::Validator any_count = CLI::Range(0, kLargestCount).description("");
  app.add_option("--conversations", flags.conversations,
                 "A file of chats to replay turn by turn, in place of random prompts")
      ->check(CheckNotEmpty);
  AddCount(app, "--num-prompts", flags.prompts, kLargestCount, "How many requests")
      ->capture_default_str();
  app.add_option("--num-warmups", flags.warmups, "Requests before those")->check(any_count);
  app.add_option("--request-rate", flags.request_rate, "A second; inf sends all at once")
      ->check(Between(1e-3, HUGE_VAL, "0.001 or more, or inf"))
      ->capture_default_str();
  app.add_option("--burstiness", flags.burstiness, "1 is Poisson, less is burstier, inf is even")
      ->check(Between(1e-3, HUGE_VAL, "0.001 or more, or inf"))
      ->capture_default_str();
  AddCount(app, "--max-concurrency", flags.max_concurrency, kLargestCount,
           "The most requests in flight");
  AddCount(app, "--random-input-len", flags.input_tokens, kLargestCount, "Tokens in a prompt")
      ->capture_default_str();
  AddCount(app, "--random-output-len", flags.output_tokens, kLargestCount, "Tokens in a reply")
      ->capture_default_str();
  app.add_option("--random-prefix-len", flags.prefix_tokens, "More tokens, that all prompts share")
      ->check(any_count);
  app.add_option("--random-range-ratio", flags.range_ratio, "Lengths vary by up to this share")
      ->check(Between(0, std::nextafter(1.0, 0.0), "0 or more, and less than 1"));
  app.add_option("--seed", flags.seed, "For prompts, lengths and arrivals")->capture_default_str();
  app.add_flag("--ignore-eos", flags.ignore_eos, "On by default; --no-ignore-eos lets replies end");
  app.add_option("--temperature", flags.temperature, "By default the server's")
      ->check(Between(0, 1000, "0 to 1000"));
  app.add_option("--extra-body", flags.extra_body, "JSON to add to a request; null removes a field")
      ->check(CheckJsonObject);
}

void SetGoodput(const std::vector<std::string>& objectives, BenchFlags& flags) {
  for (const std::string& objective : objectives) {
    const std::string metric = objective.substr(0, 4);
    char* end = nullptr;
    const bool named = (metric == "ttft" || metric == "tpot" || metric == "e2el") &&
                       objective.size() > 5 && objective[4] == ':';
    const double limit = named ? std::strtod(&objective[5], &end) : -1;
    if (!(limit >= 0) || *end != '\0') {
      throw CLI::ValidationError("--goodput", "expected ttft:MS, tpot:MS or e2el:MS");
    }
    flags.goodput_ms[metric] = limit;
  }
}

void AddBenchReportFlags(CLI::App& app, BenchFlags& flags) {
  AsList(app.add_option("--metric-percentiles", flags.percentiles, "By default 90,99"))
      ->delimiter(',')
      ->check(Between(0, 100, "percentiles from 0 to 100"));
  AsList(app.add_option_function<std::vector<std::string>>(
      "--goodput", [&flags](const std::vector<std::string>& texts) { SetGoodput(texts, flags); },
      "Limits in ms for a request to count as good, such as ttft:500 tpot:50"));
  app.add_flag("--disable-tqdm", flags.hide_progress, "Show no progress");
  app.add_flag("--json", flags.json, "Print JSON in place of the table");
  app.add_flag("--save-result", flags.save_result, "Write the JSON to a file");
  app.add_flag("--save-detailed", flags.save_detailed, "Put every request's figures in the JSON");
  app.add_option("--result-dir", flags.result_dir, "That file's folder");
  app.add_option("--result-filename", flags.result_filename, "Its name; implies --save-result");
  app.add_option("--label", flags.label, "A name for the run, in the JSON");
  AsList(app.add_option("--metadata", flags.metadata, "KEY=VALUE, for the JSON"))
      ->check(CheckAssignment);
}

}  // namespace

void AddBenchFlags(CLI::App& app, BenchFlags& flags) {
  AddBenchServerFlags(app, flags);
  AddBenchLoadFlags(app, flags);
  AddBenchReportFlags(app, flags);
  app.parse_complete_callback([&app, &flags] {
    CheckApiKey(flags.api_key);
    if (flags.conversations.empty()) return;
    if (app.count("--num-prompts") == 0) flags.prompts = kLargestCount;
    for (const char* flag : {"--random-input-len", "--random-prefix-len", "--random-range-ratio"}) {
      if (app.count(flag) > 0)
        throw CLI::ValidationError(flag, "--conversations has its own prompts");
    }
  });
}

}  // namespace conclave::cli
