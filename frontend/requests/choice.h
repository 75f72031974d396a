// A call has `n` choices for each of its prompts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/block_hash.h"
#include "base/memory_budget.h"
#include "base/shared_list.h"
#include "conclave/control/control.pb.h"
#include "text/detokenizer.h"
#include "text/parsers/output_parser.h"
#include "text/stop_filter.h"

namespace conclave::frontend {

struct CallShape {
  int choices = 1;
  int choices_per_prompt = 1;
  int64_t priority = 0;
  std::string trace_id;  // for the log; may be empty
};

// What a choice holds that its call's other choices do not share.
struct ChoiceBytes {
  size_t lasting = 0;
  // For its Submit on the way to a rank, and for what the first reply tells of the prompt.
  size_t first_reply = 0;
};

// One output of a call, checked and ready for any rank to run. Copies share all that can be large.
struct Choice {
  SharedList<int32_t> prompt;
  // A rank is sent `decoding` merged into `settings`, if there are any.
  std::shared_ptr<const control::Decoding> settings;
  control::Decoding decoding;
  std::string cache_scope;            // see control::Submit
  SharedList<BlockId> prompt_blocks;  // empty without prefix caching
  text::Detokenizer::Options text;
  text::StopFilter::Options stops;
  // Those of the decoding's stop tokens that the client named.
  SharedList<int32_t> requested_stop_tokens;
  int32_t index = 0;
  bool return_prompt_token_ids = false;
  // The prompt's text, if the output starts with it.
  std::shared_ptr<const std::string> echo;
  // The client asked for no tokens. A rank always samples one, which is then dropped.
  bool prompt_only = false;

  // Absent if the text can hold neither reasoning nor calls.
  std::optional<text::OutputParser::Options> parsing;
  bool include_reasoning = true;
  // As with OpenAI and vLLM, a call that the client named ends with "stop".
  v1::FinishReason finish_after_calls = v1::FINISH_REASON_TOOL_CALLS;

  // Covers what the call's choices share, and each one's `bytes` until its Generation takes them.
  std::shared_ptr<MemoryCharge> call_memory;
  ChoiceBytes bytes;
};

}  // namespace conclave::frontend
