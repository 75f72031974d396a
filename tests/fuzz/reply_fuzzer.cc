// The input is a model's reply, which is read in every dialect. It counts as accepted if one of
// them finds calls, and none that is broken.

#include "tests/fuzz/fuzz_target.h"
#include "tests/parsers/sample_replies.h"
#include "text/detokenizer.h"

namespace conclave {
namespace {

void Fuzz(std::string_view input) {
  const std::string text = ToValidUtf8(input);
  input_was_accepted = false;
  for (const SampleReply& sample : kSampleReplies) {
    const OutputParser::Options options = {
        .start = ReplyStart::kUndecided, .dialect = sample.dialect, .tools = SampleTools()};
    const Reading whole = ReadChunks(options, {text});
    CONCLAVE_CHECK(ReadChunks(options, Bytes(text)) == whole);
    CONCLAVE_CHECK(OnlyBrokenCallsAreOpen(whole));
    input_was_accepted |= !whole.output.calls.empty() && !whole.broken;
  }
}

}  // namespace
}  // namespace conclave

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  conclave::Fuzz(conclave::AsText(data, size));
  return 0;
}
