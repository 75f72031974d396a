// Weighs a chat before it is rendered, which takes many times the memory of its messages.
#pragma once

#include <cstddef>
#include <string>

#include <absl/status/status.h>

#include "conclave/v1/inference.pb.h"

namespace conclave::frontend {

// This many JSON values take about as much memory to render as a message, a part or a call.
inline constexpr size_t kValuesLikeAnItem = 4;

class ChatSize {
 public:
  explicit ChatSize(const v1::Chat& chat);

  // Refuses more JSON values than a model with this context could be shown.
  absl::Status CheckValues(int max_model_len) const;
  // Refuses a chat that no template could fit into the context.
  absl::Status CheckLength(int max_model_len, size_t most_text_bytes) const;

  // Whether it has so many short items that rendering it takes over ten times its size.
  bool is_dense() const;
  // For the copies and trees that are made of it. A Jinja template charges for its own values.
  size_t bytes_to_render() const;
  // For what reads the calls in its replies.
  size_t bytes_of_tools() const { return bytes_of_tools_; }

 private:
  void AddJson(const std::string& text);

  size_t messages_;
  size_t items_ = 0;
  size_t json_values_ = 0;
  size_t bytes_;
  // Without the assistant's text, of which a template may drop the reasoning.
  size_t shown_bytes_ = 0;
  size_t bytes_of_tools_ = 0;
};

}  // namespace conclave::frontend
