// The input is a model's reply, which is read in every dialect. It counts as accepted if one of
// them finds calls, and none that is broken.

#include "tests/fuzz/fuzz_target.h"
#include "tests/parsers/sample_replies.h"
#include "text/detokenizer.h"

namespace conclave {
namespace {

void Fuzz(std::string_view input) {
  const std::string text = text::ToValidUtf8(input);
  input_was_accepted = false;
  for (const text::SampleReply& sample : text::AllSampleReplies()) {
    const text::OutputParser::Options options = {.start = text::ReplyStart::kUndecided,
                                                 .dialect = sample.dialect,
                                                 .tools = text::SampleTools()};
    const text::Reading whole = text::ReadChunks(options, {text});
    CONCLAVE_CHECK(text::ReadChunks(options, text::Bytes(text)) == whole);
    CONCLAVE_CHECK(text::OnlyBrokenCallsAreOpen(whole));
    input_was_accepted |= !whole.output.calls.empty() && !whole.broken;
  }
}

}  // namespace
}  // namespace conclave

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  conclave::Fuzz(conclave::AsText(data, size));
  return 0;
}
