// The markers of Harmony, gpt-oss's format. A message is: kStart ROLE kChannel CHANNEL kMessage
// TEXT kEnd. That of a call has "to=functions.NAME" before or after its channel.
#pragma once

#include <string_view>

namespace conclave::text::harmony {

inline constexpr std::string_view kStart = "<|start|>";
inline constexpr std::string_view kChannel = "<|channel|>";
inline constexpr std::string_view kConstrain = "<|constrain|>";  // comes before the text's type
inline constexpr std::string_view kMessage = "<|message|>";
inline constexpr std::string_view kEnd = "<|end|>";
// These two stand in place of kEnd, and end the reply.
inline constexpr std::string_view kReturn = "<|return|>";
inline constexpr std::string_view kCall = "<|call|>";

inline constexpr std::string_view kAnalysis = "analysis";  // the channel of reasoning

}  // namespace conclave::text::harmony
