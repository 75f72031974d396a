// The Responses API's tools, as the functions that a chat has.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "conclave/v1/inference.pb.h"
#include "frontend/api/json_field.h"

namespace conclave::frontend {

// What the client calls a function that the model is offered.
struct ClientTool {
  enum class Kind : uint8_t {
    kFunction,
    kCustom,  // takes free text, which the model gives as the parameter `input`
    kSearch,  // finds further tools
  };

  Kind kind = Kind::kFunction;
  std::string name;
  std::string name_space;  // may be empty
};
// By the names that the model uses.
using ClientTools = std::map<std::string, ClientTool, std::less<>>;

inline constexpr const char* kSearchToolName = "tool_search";

// The model's name for the `name` in the `namespace` of a call or of a choice.
std::string ModelsNameFor(const JsonField& holder);

// Offers a list's tools to the model, and returns their names. `kept` may be null. It gets the JSON
// of the list's items, but for the tools that OpenAI would run itself, which are left out.
std::vector<std::string> ReadResponsesTools(const JsonField& list, v1::Chat& chat,
                                            ClientTools& tools,
                                            std::vector<std::string>* kept = nullptr);
// After all the tools.
void ReadResponsesToolChoice(const JsonField& choice, v1::Chat& chat);

}  // namespace conclave::frontend
