#include "checkpoint/manifest/manifest.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/status.h"
#include "checkpoint/manifest/text_prefix.h"
#include "model/describe.h"
#include "model/model_tensors.h"

namespace conclave::checkpoint {
namespace {

class ManifestBuilder {
 public:
  ManifestBuilder(const model::ModelDescription& model, const TensorsByName& tensors,
                  const FormatHints& hints, std::string prefix, Findings& findings)
      : model_(model),
        tensors_(tensors),
        prefix_(std::move(prefix)),
        findings_(findings),
        ledger_(tensors, hints, findings) {}

  Manifest Build(bool may_tie_head) && {
    AddEnds(may_tie_head);
    for (int layer = 0; layer < model_.main_layers(); ++layer) {
      Add(model::LayerTensors(model_, layer), layer, LayerPrefix(layer));
      // GLM-5's releases have one in every layer, and --hf-overrides may make layers share.
      const auto* mla = std::get_if<model::MlaSpec>(&model_.layers[layer].attention);
      if (mla != nullptr && mla->indexer.reuses_choice) {
        ledger_.SetAside(LayerPrefix(layer) + "self_attn.indexer.",
                         "the layer uses an earlier one's choice");
      }
    }
    if (model_.has_prediction_block()) AddPredictionBlock();
    SetAsideOtherParts();
    return std::move(ledger_).Close(model_.family);
  }

 private:
  std::string LayerPrefix(size_t layer) const {
    return fmt::format("{}layers.{}.", prefix_, layer);
  }

  // Without a head, this is the outermost place, so that a fault gives the usual name.
  Module FindHead(const model::TensorSpec& spec) {
    Module head;
    for (const std::string& prefix : EnclosingPrefixes(prefix_)) {
      head = ledger_.FindModule(FindName(spec, prefix));
      if (!head.parts.empty()) break;
    }
    return head;
  }

  // It lies beside the layers, or else further out.
  std::string FindDrafter() const {
    std::string found;
    for (const std::string& prefix : EnclosingPrefixes(prefix_)) {
      found = prefix + "mtp";
      if (HasModule(found)) break;
    }
    return found + '.';
  }

  void AddPredictionBlock() {
    using enum model::BlockPlace;
    const model::BlockPlace place = model_.names.block_place;
    const int first = model_.main_layers();
    const int last = first + model_.draft_layers() - 1;
    const auto prefix_of = [&](int layer) {
      if (place == kAfterLayers) return LayerPrefix(layer);
      return place == kModule ? FindDrafter() : fmt::format("{}{}.", FindDrafter(), layer - first);
    };
    Add(model::BlockInputTensors(model_), first, prefix_of(first));
    for (int layer = first; layer <= last; ++layer) {
      Add(model::LayerTensors(model_, layer), layer,
          prefix_of(layer) + (place == kModule ? "layers.0." : ""));
    }
    const std::string end = prefix_of(last);
    Add(model::FinalTensors(model_, /*of_drafter=*/true), last,
        place == kAfterLayers ? end + "shared_head." : end);
    for (const char* copy : {"embed_tokens.", "shared_head.head."}) {
      ledger_.SetAside(end + copy, "the MTP block shares the model's own");
    }
    ledger_.SetAside(end + "confidence_head.",
                     "the load alone decides how many drafts are verified");
  }

  void SetAsideOtherParts() {
    constexpr std::string_view kPrediction = "only speculation by MTP or DSpark could use them";
    for (size_t layer = model_.layers.size();
         tensors_.contains(LayerPrefix(layer) + "enorm.weight"); ++layer) {
      ledger_.SetAside(LayerPrefix(layer), kPrediction);
    }
    std::vector<std::string> prefixes = EnclosingPrefixes(prefix_);
    prefixes.emplace_back("model.");
    for (const std::string& prefix : prefixes) {
      if (!model_.has_dspark()) ledger_.SetAside(prefix + "mtp.", kPrediction);
      for (const char* part :
           {"vision_tower.", "multi_modal_projector.", "mm_projector.", "visual.", "vision.",
            "aligner.", "image_", "embed_vision.", "vision_embedder."}) {
        ledger_.SetAside(prefix + part, "they are for vision, and only text is served");
      }
      for (const char* part : {"audio_tower.", "embed_audio."}) {
        ledger_.SetAside(prefix + part, "they are for audio, and only text is served");
      }
    }
  }

  // For a weight that is not there, this is the name that its neighbours suggest.
  std::string FindName(const model::TensorSpec& spec, std::string_view prefix) {
    const auto name = [&](size_t spelling) {
      return fmt::format("{}{}{}", prefix, spec.names[spelling],
                         spec.kind == model::TensorKind::kNorm ? ".weight" : "");
    };
    if (spec.names.size() == 1) return name(0);
    for (size_t each = 0; each < spec.names.size(); ++each) {
      if (tensors_.contains(name(each)) || HasModule(name(each))) return name(spelling_ = each);
    }
    return name(spelling_ < spec.names.size() ? spelling_ : 0);
  }

  void Add(const model::TensorList& list, int layer, const std::string& prefix) {
    for (const model::TensorSpec& spec : list.tensors) {
      const model::WeightId id = {spec.role, layer};
      const std::string name = FindName(spec, prefix);
      Shape dimensions = {static_cast<uint64_t>(spec.columns)};
      if (spec.rows > 0) dimensions.insert(dimensions.begin(), spec.rows);
      if (spec.kind == model::TensorKind::kTaps) dimensions.insert(dimensions.begin() + 1, 1);
      if (spec.kind == model::TensorKind::kMatrix) {
        ledger_.Add(id, spec.is_bare ? ledger_.FindFusedModule(name, "") : ledger_.FindModule(name),
                    {spec.rows, spec.columns});
      } else if (spec.kind == model::TensorKind::kHostTable) {
        ledger_.AddHostTable(id, ledger_.FindModule(name), {spec.rows, spec.columns});
      } else if (spec.kind == model::TensorKind::kIntegers) {
        ledger_.AddIntegers(id, name, dimensions);
      } else if (spec.kind == model::TensorKind::kExpertNumbers) {
        ledger_.AddExpertNumbers(id, name, dimensions, model_.layers[layer].moe()->experts);
      } else if (const std::string fused = prefix + std::string(spec.fused.name);
                 tensors_.contains(fused)) {
        dimensions.front() *= spec.fused.sections;
        ledger_.AddValues(id, fused, dimensions, spec.fused.sections, spec.fused.section);
      } else {
        ledger_.AddValues(id, name, dimensions);
      }
    }
    for (const model::MlpTensors& mlp : list.mlps) {
      mlp.experts > 0 ? AddExperts(mlp, layer, prefix) : AddDenseMlp(mlp, layer, prefix);
    }
  }

  void AddEnds(bool may_tie_head) {
    const model::TensorList ends = model::VocabularyTensors(model_);
    const Module embedding = ledger_.FindModule(FindName(ends.tensors.front(), prefix_));
    const Module head = FindHead(ends.tensors.back());
    const Slice slice = {model_.vocabulary_size, model_.hidden_size};
    Add(model::FinalTensors(model_), model::WeightId::kNone, prefix_);
    if (may_tie_head && (embedding.parts.empty() || head.parts.empty())) {
      // Writers keep either name of a tied pair.
      ledger_.Add({model::kEmbedding}, head.parts.empty() ? embedding : head, slice);
      return;
    }
    ledger_.Add({model::kEmbedding}, embedding, slice);
    ledger_.Add({model::kHead}, head, slice);
    if (may_tie_head) {
      // transformers ties them only if they are equal, so the stored head is right either way.
      findings_.AddWarning("stored head",
                           "config.json ties the head to the embedding, but lm_head is stored too "
                           "and is used");
    }
  }

  bool HasModule(std::string_view prefix, std::string_view name = "") const {
    return !ledger_.FindModule(prefix, name).parts.empty();
  }

  // Without any of its tensors, a fault gives the original names.
  const model::MlpNames& ChooseDenseNames(const model::MlpTensors& mlp,
                                          const std::string& prefix) const {
    for (const model::MlpNames& names : mlp.names) {
      if (HasModule(prefix + std::string(names.prefix), names.gate)) return names;
    }
    for (const model::MlpNames& names : mlp.names) {
      if (HasModule(prefix, names.prefix.substr(0, names.prefix.size() - 1))) return names;
    }
    return mlp.names.front();
  }

  void AddDenseMlp(const model::MlpTensors& mlp, int layer, const std::string& layer_prefix) {
    const model::MlpNames& names = ChooseDenseNames(mlp, layer_prefix);
    const std::string prefix = layer_prefix + std::string(names.prefix);
    if (!names.is_fused())
      return AddProjections(layer, model::WeightId::kNone, prefix, names, mlp.width);
    const Module gate_up = ledger_.FindModule(prefix, names.gate);
    Slice half = {.rows = mlp.width, .columns = model_.hidden_size, .sections = 2};
    if (ledger_.Add({model::kGate, layer}, gate_up, half)) {
      half.section = 1;
      ledger_.Add({model::kUp, layer}, gate_up, half);
    }
    ledger_.Add({model::kDown, layer}, ledger_.FindModule(prefix, names.down),
                {model_.hidden_size, mlp.width});
  }

  void AddExperts(const model::MlpTensors& moe, int layer, const std::string& layer_prefix) {
    const auto present = std::ranges::find_if(
        moe.names, [&](const model::MlpNames& each) { return HasExperts(layer_prefix, each); });
    if (present == moe.names.end() && AddMlxExperts(moe, layer, layer_prefix)) return;
    // Without any, a fault gives the original names.
    const model::MlpNames& names = present != moe.names.end() ? *present : moe.names.front();
    const std::string prefix = layer_prefix + std::string(names.prefix);
    if (names.is_fused()) {
      return ledger_.AddFusedExperts(layer, ledger_.FindFusedModule(prefix, names.gate),
                                     ledger_.FindFusedModule(prefix, names.down), moe,
                                     model_.hidden_size, names.alternates);
    }
    for (int expert = 0; expert < moe.experts; ++expert) {
      AddProjections(layer, expert, fmt::format("{}{}.", prefix, expert), names, moe.width);
    }
  }

  // MLX keeps a stack for each projection, in the module that held the experts. False without any.
  bool AddMlxExperts(const model::MlpTensors& moe, int layer, const std::string& prefix) {
    const std::string_view original = moe.names.front().prefix;
    const std::string stacks =
        fmt::format("{}{}.switch_mlp", prefix, original.substr(0, original.find('.')));
    if (!HasModule(stacks)) return false;
    const Slice inward = {.rows = moe.width, .columns = model_.hidden_size, .experts = moe.experts};
    ledger_.AddStack(model::kGate, layer, ledger_.FindModule(stacks, ".gate_proj"), inward);
    ledger_.AddStack(model::kUp, layer, ledger_.FindModule(stacks, ".up_proj"), inward);
    ledger_.AddStack(model::kDown, layer, ledger_.FindModule(stacks, ".down_proj"),
                     {.rows = model_.hidden_size, .columns = moe.width, .experts = moe.experts});
    return true;
  }

  void AddProjections(int layer, int expert, std::string_view prefix, const model::MlpNames& names,
                      int width) {
    const int hidden = model_.hidden_size;
    ledger_.Add({model::kGate, layer, expert}, ledger_.FindModule(prefix, names.gate),
                {width, hidden});
    ledger_.Add({model::kUp, layer, expert}, ledger_.FindModule(prefix, names.up), {width, hidden});
    ledger_.Add({model::kDown, layer, expert}, ledger_.FindModule(prefix, names.down),
                {hidden, width});
  }

  bool HasExperts(const std::string& layer_prefix, const model::MlpNames& names) const {
    const std::string prefix = layer_prefix + std::string(names.prefix);
    if (names.is_fused()) {
      return !ledger_.FindFusedModule(prefix, names.gate).parts.empty() ||
             !ledger_.FindFusedModule(prefix, names.down).parts.empty();
    }
    // ':' follows the digits.
    return tensors_.lower_bound(prefix + '0') != tensors_.lower_bound(prefix + ':');
  }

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
  return ManifestBuilder(model, tensors, hints, std::move(prefix), findings)
      .Build(model::MayTieHead(family, config));
}

}  // namespace conclave::checkpoint
