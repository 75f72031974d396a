#include "tests/checkpoint/draft_checkpoint.h"

#include <random>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/json.h"

namespace conclave::checkpoint {
namespace {

std::string Transposed(const DraftTensor& matrix) {
  const uint64_t rows = matrix.shape[0];
  const uint64_t columns = matrix.shape[1];
  const uint64_t size = matrix.bytes.size() / (rows * columns);
  std::string bytes;
  for (uint64_t column = 0; column < columns; ++column) {
    for (uint64_t row = 0; row < rows; ++row) {
      bytes += matrix.bytes.substr((row * columns + column) * size, size);
    }
  }
  return bytes;
}

void Stack(DraftTensor matrix, bool transposed, DraftTensor& stack) {
  if (transposed) matrix = {matrix.type, {matrix.shape[1], matrix.shape[0]}, Transposed(matrix)};
  stack.type = matrix.type;
  stack.shape = {DraftCheckpoint::kExperts, matrix.shape[0], matrix.shape[1]};
  stack.bytes += matrix.bytes;
}

}  // namespace

DraftTensor RandomTensor(std::string_view seed, const std::vector<uint64_t>& shape,
                         const std::string& type) {
  uint64_t bytes = type.ends_with("16") ? 2 : 1;
  if (type.ends_with("32")) bytes = 4;
  for (const uint64_t size : shape) bytes *= size;
  std::minstd_rand random(std::hash<std::string_view>()(seed));
  DraftTensor tensor = {type, shape, std::string(bytes, '\0')};
  for (char& byte : tensor.bytes) byte = static_cast<char>(random() >> 8);
  return tensor;
}

std::string SafetensorsFile(std::string_view header, std::string_view data) {
  std::string file;
  for (int shift = 0; shift < 64; shift += 8) file += static_cast<char>(header.size() >> shift);
  return file.append(header).append(data);
}

std::string SafetensorsFile(const DraftTensors& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                          Json(name).dump(), tensor.type, fmt::join(tensor.shape, ","), data.size(),
                          data.size() + tensor.bytes.size());
    data += tensor.bytes;
  }
  header += header.size() % 2 == 0 ? "}" : "} ";
  return SafetensorsFile(header, data);
}

std::string ExpertTensorName(int layer, int expert, std::string_view projection) {
  return fmt::format("model.layers.{}.mlp.experts.{}.{}_proj.weight", layer, expert, projection);
}

DraftCheckpoint::DraftCheckpoint(uint64_t hidden, uint64_t width, const std::string& type) {
  Configure(R"({"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe",
                "vocab_size": 19, "num_hidden_layers": 2, "num_attention_heads": 4,
                "num_key_value_heads": 2, "head_dim": 6, "num_experts": 5,
                "num_experts_per_tok": 2, "rope_theta": 1000, "eos_token_id": 3})");
  Configure(fmt::format(R"({{"hidden_size": {}, "moe_intermediate_size": {}}})", hidden, width));

  const auto add = [&](const std::string& name, const std::vector<uint64_t>& shape) {
    tensors[name] = RandomTensor(name, shape, type);
  };
  add("model.embed_tokens.weight", {19, hidden});
  add("model.norm.weight", {hidden});
  add("lm_head.weight", {19, hidden});
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string prefix = fmt::format("model.layers.{}.", layer);
    add(prefix + "input_layernorm.weight", {hidden});
    add(prefix + "post_attention_layernorm.weight", {hidden});
    add(prefix + "self_attn.q_proj.weight", {24, hidden});
    add(prefix + "self_attn.k_proj.weight", {12, hidden});
    add(prefix + "self_attn.v_proj.weight", {12, hidden});
    add(prefix + "self_attn.o_proj.weight", {hidden, 24});
    add(prefix + "self_attn.q_norm.weight", {6});
    add(prefix + "self_attn.k_norm.weight", {6});
    add(prefix + "mlp.gate.weight", {kExperts, hidden});
    for (int expert = 0; expert < kExperts; ++expert) {
      add(ExpertTensorName(layer, expert, "gate"), {width, hidden});
      add(ExpertTensorName(layer, expert, "up"), {width, hidden});
      add(ExpertTensorName(layer, expert, "down"), {hidden, width});
    }
  }
}

void DraftCheckpoint::Configure(std::string_view json) {
  const Json settings = ParseJson(json).value();
  for (const auto& [key, value] : settings.items()) settings_[key] = value.dump();
}

void DraftCheckpoint::FuseExperts(bool transposed) {
  for (int layer = 0; layer < kLayers; ++layer) {
    const std::string prefix = fmt::format("model.layers.{}.mlp.experts.", layer);
    for (int expert = 0; expert < kExperts; ++expert) {
      const auto take = [&](std::string_view projection) {
        return tensors.extract(ExpertTensorName(layer, expert, projection)).mapped();
      };
      DraftTensor gate_up = take("gate");
      gate_up.shape[0] *= 2;
      gate_up.bytes += take("up").bytes;
      Stack(gate_up, transposed, tensors[prefix + "gate_up_proj"]);
      Stack(take("down"), transposed, tensors[prefix + "down_proj"]);
    }
  }
}

void DraftCheckpoint::Write(int shards) const {
  std::vector<std::string> settings;
  for (const auto& [key, value] : settings_) {
    settings.push_back(fmt::format("\"{}\": {}", key, value));
  }
  folder.Write("config.json", fmt::format("{{{}}}", fmt::join(settings, ",\n")));
  if (shards == 1) {
    folder.Write("model.safetensors", SafetensorsFile(tensors));
    return;
  }

  std::map<std::string, DraftTensors> files;
  Json index;
  for (int count = 0; const auto& [name, tensor] : tensors) {
    const std::string file =
        fmt::format("model-{:05}-of-{:05}.safetensors", count++ % shards + 1, shards);
    files[file][name] = tensor;
    index["weight_map"][name] = file;
  }
  for (const auto& [file, contents] : files) folder.Write(file, SafetensorsFile(contents));
  folder.Write("model.safetensors.index.json", index.dump());
}

absl::StatusOr<std::unique_ptr<Checkpoint>> DraftCheckpoint::Open() const {
  return Checkpoint::Open(folder.path());
}

absl::StatusOr<std::unique_ptr<Checkpoint>> DraftCheckpoint::WriteAndOpen() const {
  Write();
  return Open();
}

}  // namespace conclave::checkpoint
