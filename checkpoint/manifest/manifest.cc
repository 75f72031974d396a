#include "checkpoint/manifest/manifest.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/status.h"
#include "checkpoint/manifest/text_prefix.h"
#include "model/describe.h"
#include "model/tensor_names.h"
#include "model/weight_shapes.h"

namespace conclave::checkpoint {
namespace {

class ManifestBuilder {
 public:
  ManifestBuilder(const model::Family& family, const model::ModelDescription& model,
                  const TensorsByName& tensors, const FormatHints& hints, std::string prefix,
                  Findings& findings)
      : family_(family),
        model_(model),
        tensors_(tensors),
        prefix_(std::move(prefix)),
        findings_(findings),
        ledger_(tensors, hints, findings) {}

  Manifest Build(bool may_tie_head) && {
    AddEnds(may_tie_head);
    for (int layer = 0; layer < model_.main_layers(); ++layer) {
      AddLayer(layer, LayerPrefix(layer));
    }
    if (model_.has_prediction_block()) AddPredictionBlock(model_.main_layers());
    SetAsideOtherParts();
    return std::move(ledger_).Close(family_.name);
  }

 private:
  std::string LayerPrefix(size_t layer) const {
    return fmt::format("{}layers.{}.", prefix_, layer);
  }

  // Without a head, this is the outermost place, so that a fault gives the usual name.
  Module FindHead() {
    Module head;
    for (const std::string& prefix : EnclosingPrefixes(prefix_)) {
      head = ledger_.FindModule(FindName({model::Role::kHead}, prefix));
      if (!head.parts.empty()) break;
    }
    return head;
  }

  // V4's block lies beside the layers, or else further out.
  std::string FindSeparateBlock() const {
    std::string found;
    for (const std::string& prefix : EnclosingPrefixes(prefix_)) {
      found = prefix + "mtp.0";
      if (!ledger_.FindModule(found).parts.empty()) break;
    }
    return found + '.';
  }

  void AddPredictionBlock(int layer) {
    const bool is_separate = model_.prediction_block == model::PredictionBlock::kSummedInStreams;
    const std::string prefix = is_separate ? FindSeparateBlock() : LayerPrefix(layer);
    AddNamed(model::BlockInputShapes(model_), layer, prefix);
    AddLayer(layer, prefix);
    AddNamed(model::FinalShapes(model_), layer, is_separate ? prefix : prefix + "shared_head.");
    for (const char* copy : {"embed_tokens.", "shared_head.head."}) {
      ledger_.SetAside(prefix + copy, "the MTP block shares the model's own");
    }
  }

  void SetAsideOtherParts() {
    constexpr std::string_view kPrediction = "only speculation by MTP could use them";
    for (size_t layer = model_.layers.size();
         tensors_.contains(LayerPrefix(layer) + "enorm.weight"); ++layer) {
      ledger_.SetAside(LayerPrefix(layer), kPrediction);
    }
    std::vector<std::string> prefixes = EnclosingPrefixes(prefix_);
    prefixes.emplace_back("model.");
    for (const std::string& prefix : prefixes) {
      ledger_.SetAside(prefix + "mtp.", kPrediction);
      for (const char* part :
           {"vision_tower.", "multi_modal_projector.", "mm_projector.", "visual."}) {
        ledger_.SetAside(prefix + part, "they are for vision, and only text is served");
      }
    }
  }

  // For a weight that is not there, this is the name that its neighbours suggest.
  std::string FindName(const model::WeightShape& shape, std::string_view prefix) {
    const std::vector<std::string_view> spellings = model::SpellingsOf(family_, shape.role);
    const auto name = [&](size_t spelling) {
      return fmt::format("{}{}{}", prefix, spellings[spelling],
                         shape.kind == model::WeightKind::kNorm ? ".weight" : "");
    };
    if (spellings.size() == 1) return name(0);
    for (size_t each = 0; each < spellings.size(); ++each) {
      if (tensors_.contains(name(each)) || !ledger_.FindModule(name(each)).parts.empty()) {
        return name(spelling_ = each);
      }
    }
    return name(spelling_ < spellings.size() ? spelling_ : 0);
  }

  void AddNamed(std::span<const model::WeightShape> shapes, int layer, std::string_view prefix) {
    for (const model::WeightShape& shape : shapes) {
      const model::WeightId id = {shape.role, layer};
      const std::string name = FindName(shape, prefix);
      Shape dimensions = {static_cast<uint64_t>(shape.columns)};
      if (shape.rows > 0) dimensions.insert(dimensions.begin(), shape.rows);
      if (shape.kind == model::WeightKind::kMatrix) {
        ledger_.Add(id, ledger_.FindModule(name), {shape.rows, shape.columns});
      } else if (shape.kind == model::WeightKind::kExpertNumbers) {
        ledger_.AddExpertNumbers(id, name, dimensions, model_.layers[layer].moe()->experts);
      } else {
        ledger_.AddValues(id, name, dimensions);
      }
    }
  }

  void AddEnds(bool may_tie_head) {
    const Module embedding = ledger_.FindModule(FindName({model::Role::kEmbedding}, prefix_));
    const Module head = FindHead();
    const Slice slice = {model_.vocabulary_size, model_.hidden_size};
    AddNamed(model::FinalShapes(model_), model::WeightId::kNone, prefix_);
    if (may_tie_head && (embedding.parts.empty() || head.parts.empty())) {
      // Writers keep either name of a tied pair.
      ledger_.Add({model::Role::kEmbedding}, head.parts.empty() ? embedding : head, slice);
      return;
    }
    ledger_.Add({model::Role::kEmbedding}, embedding, slice);
    ledger_.Add({model::Role::kHead}, head, slice);
    if (may_tie_head) {
      // transformers ties them only if they are equal, so the stored head is right either way.
      findings_.AddWarning("stored head",
                           "config.json ties the head to the embedding, but lm_head is stored too "
                           "and is used");
    }
  }

  void AddLayer(int layer, const std::string& prefix) {
    const model::LayerSpec& spec = model_.layers[layer];
    AddNamed(model::LayerShapes(model_, spec), layer, prefix);
    const model::MoeSpec* moe = spec.moe();
    if (moe == nullptr) return AddDenseMlp(layer, prefix + "mlp.", spec.dense_width());
    if (moe->shared_width > 0) AddSharedExperts(layer, prefix, moe->shared_width);
    AddExperts(layer, prefix, *moe);
  }

  void AddSharedExperts(int layer, const std::string& prefix, int width) {
    if (family_.has_short_names && ledger_.FindModule(prefix, "mlp.shared_experts").parts.empty()) {
      return AddProjections(layer, model::WeightId::kNone, prefix + "ffn.shared_experts.",
                            family_.expert_names.front(), width);
    }
    AddDenseMlp(layer, prefix + "mlp.shared_experts.", width);
  }

  void AddDenseMlp(int layer, std::string_view prefix, int width) {
    constexpr model::ExpertNames kApart = {"", "gate_proj", "up_proj", "down_proj"};
    const Module gate_up = ledger_.FindModule(prefix, "gate_up_proj");
    if (!ledger_.FindModule(prefix, kApart.gate).parts.empty() ||
        (gate_up.parts.empty() && !family_.fuses_gate_and_up)) {
      return AddProjections(layer, model::WeightId::kNone, prefix, kApart, width);
    }
    Slice half = {.rows = width, .columns = model_.hidden_size, .sections = 2};
    if (ledger_.Add({model::Role::kGate, layer}, gate_up, half)) {
      half.section = 1;
      ledger_.Add({model::Role::kUp, layer}, gate_up, half);
    }
    ledger_.Add({model::Role::kDown, layer}, ledger_.FindModule(prefix, kApart.down),
                {model_.hidden_size, width});
  }

  void AddExperts(int layer, const std::string& prefix, const model::MoeSpec& moe) {
    const auto present = std::ranges::find_if(
        family_.expert_names,
        [&](const model::ExpertNames& each) { return HasExperts(prefix, each); });
    if (present == family_.expert_names.end() && AddMlxExperts(layer, prefix, moe)) return;
    // Without any, a fault gives the original names.
    const model::ExpertNames& names =
        present != family_.expert_names.end() ? *present : family_.expert_names.front();
    const std::string experts_prefix = prefix + std::string(names.prefix);
    if (names.is_fused()) {
      AddFusedExperts(layer, experts_prefix, names, moe);
      return;
    }
    for (int expert = 0; expert < moe.experts; ++expert) {
      AddProjections(layer, expert, fmt::format("{}{}.", experts_prefix, expert), names, moe.width);
    }
  }

  // MLX keeps a stack for each projection, in the module that held the experts. False without any.
  bool AddMlxExperts(int layer, const std::string& prefix, const model::MoeSpec& moe) {
    const std::string_view original = family_.expert_names.front().prefix;
    const std::string stacks =
        fmt::format("{}{}.switch_mlp", prefix, original.substr(0, original.find('.')));
    if (ledger_.FindModule(stacks).parts.empty()) return false;
    const Slice inward = {.rows = moe.width, .columns = model_.hidden_size, .experts = moe.experts};
    ledger_.AddStack(model::Role::kGate, layer, ledger_.FindModule(stacks, ".gate_proj"), inward);
    ledger_.AddStack(model::Role::kUp, layer, ledger_.FindModule(stacks, ".up_proj"), inward);
    ledger_.AddStack(model::Role::kDown, layer, ledger_.FindModule(stacks, ".down_proj"),
                     {.rows = model_.hidden_size, .columns = moe.width, .experts = moe.experts});
    return true;
  }

  void AddProjections(int layer, int expert, std::string_view prefix,
                      const model::ExpertNames& names, int width) {
    const int hidden = model_.hidden_size;
    ledger_.Add({model::Role::kGate, layer, expert}, ledger_.FindModule(prefix, names.gate),
                {width, hidden});
    ledger_.Add({model::Role::kUp, layer, expert}, ledger_.FindModule(prefix, names.up),
                {width, hidden});
    ledger_.Add({model::Role::kDown, layer, expert}, ledger_.FindModule(prefix, names.down),
                {hidden, width});
  }

  void AddFusedExperts(int layer, std::string_view prefix, const model::ExpertNames& names,
                       const model::MoeSpec& moe) {
    const Module gate_up = ledger_.FindFusedModule(prefix, names.gate);
    const Module down = ledger_.FindFusedModule(prefix, names.down);
    ledger_.AddFusedExperts(layer, gate_up, down, moe, model_.hidden_size);
  }

  bool HasExperts(const std::string& layer_prefix, const model::ExpertNames& names) const {
    const std::string prefix = layer_prefix + std::string(names.prefix);
    if (names.is_fused()) {
      return !ledger_.FindFusedModule(prefix, names.gate).parts.empty() ||
             !ledger_.FindFusedModule(prefix, names.down).parts.empty();
    }
    // ':' follows the digits.
    return tensors_.lower_bound(prefix + '0') != tensors_.lower_bound(prefix + ':');
  }

  const model::Family& family_;
  const model::ModelDescription& model_;
  const TensorsByName& tensors_;
  const std::string prefix_;  // of the text model
  Findings& findings_;
  Ledger ledger_;
  size_t spelling_ = 0;  // which of its spellings the latest weight with several had
};

}  // namespace

Manifest BuildManifest(const model::Family& family, const model::Config& config,
                       const model::ModelDescription& model, const TensorsByName& tensors,
                       const FormatHints& hints, Findings& findings) {
  std::string prefix =
      FindTextPrefix(tensors, family, model::IsLabelledMultimodal(family, config), findings);
  return ManifestBuilder(family, model, tensors, hints, std::move(prefix), findings)
      .Build(model::MayTieHead(family, config));
}

}  // namespace conclave::checkpoint
