#include "text/parsers/output_parser.h"

#include "text/parsers/harmony_reader.h"
#include "text/parsers/marker_reader.h"

namespace conclave::text {

OutputParser::OutputParser(const Options& options)
    : reader_(options.dialect == CallDialect::kHarmony ? MakeHarmonyReader(options)
                                                       : MakeMarkerReader(options)) {}
OutputParser::OutputParser(OutputParser&&) noexcept = default;
OutputParser& OutputParser::operator=(OutputParser&&) noexcept = default;
OutputParser::~OutputParser() = default;

void OutputParser::Push(std::string_view text, ParsedOutput& output) {
  reader_->Read(text, /*ended=*/false, output);
}

void OutputParser::Finish(ParsedOutput& output) { reader_->Read({}, /*ended=*/true, output); }

int OutputParser::call_count() const { return reader_->call_count(); }

bool OutputParser::has_broken_call() const { return reader_->has_broken_call(); }

bool OutputParser::in_reasoning() const { return reader_->in_reasoning(); }

}  // namespace conclave::text
