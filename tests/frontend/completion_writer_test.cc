#include "frontend/http/completion_writer.h"

#include <string>
#include <vector>

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

namespace conclave::frontend {
namespace {

TEST(CompletionWriterTest, AChatsChoicesAppearInOrderAndEachHasItsRoleOnce) {
  CompletionWriter writer({.route = OpenAiRoute::kChat, .stream = true}, "id", "model");
  std::vector<std::string> chunks;
  for (const int index : {2, 0, 3, 1, 2}) {
    for (const std::string& chunk : writer.OpenChoicesBefore(index)) chunks.push_back(chunk);
    v1::GenerateReply reply;
    reply.set_index(index);
    reply.set_text("a");
    chunks.push_back(writer.Chunk(reply));
  }
  std::string seen;
  for (const std::string& chunk : chunks) {
    const nlohmann::json choice = nlohmann::json::parse(chunk)["choices"][0];
    seen += choice["index"].dump() + (choice["delta"].contains("role") ? "+" : "") +
            choice["delta"]["content"].get<std::string>() + " ";
  }
  EXPECT_EQ(seen, "0+ 1+ 2+a 0a 3+a 1a 2a ");
}

}  // namespace
}  // namespace conclave::frontend
