// Reads a reply that is a series of Harmony's messages.
#pragma once

#include <memory>

#include "text/parsers/reply_reader.h"

namespace conclave::text {

// A message to a recipient is a call, on any channel, if there are tools and it is a JSON object.
// Others are reasoning on the channel `analysis`, and content on any other or without a header.
std::unique_ptr<ReplyReader> MakeHarmonyReader(const OutputParser::Options& options);

}  // namespace conclave::text
