// Reads a reply in which markers set reasoning and calls apart from the text around them.
#pragma once

#include <memory>

#include "text/parsers/reply_reader.h"

namespace conclave::text {

std::unique_ptr<ReplyReader> MakeMarkerReader(const OutputParser::Options& options);

}  // namespace conclave::text
