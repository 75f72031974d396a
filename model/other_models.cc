#include "model/other_models.h"

#include <string>

#include <absl/strings/ascii.h>

#include "base/word_list.h"

namespace conclave::model {
namespace {

// Chiefly the language models of transformers 5.17, with only letters and digits.
constexpr std::string_view kOtherModels =
    "afmoe, apertus, arcee, aria, axk1, axk2, bamba, bart, bert, bertgeneration, bigbird, "
    "bigbirdpegasus, biogpt, bitnet, blenderbot, blenderbotsmall, bloom, blt, camembert, codegen, "
    "cohere, cohere2, cohere2moe, coherecompass, cpmant, ctrl, cwm, data2vec, dbrx, diffllama, "
    "doge, dots1, electra, emu3, ernie, ernie45, ernie45moe, exaone4, exaonemoe, falcon, "
    "falconh1, falconmamba, flexolmo, fuyu, gemma, gemma2, gemma3n, gemma4assistant, "
    "gemma4unifiedassistant, git, glm, gotocr2, gpt2, gptbigcode, gptj, gptneo, "
    "gptneox, gptneoxjapanese, gptsw3, granite, granitemoehybrid, granitemoeshared, "
    "granitemoeswa, graniteswa, helium, hrm, hunyuandensev1, hunyuanmoev1, hunyuanv1dense, "
    "hunyuanv1moe, hyperclovax, hyv3, hyv4, inkling, jais2, jamba, jetmoe, kimilinear, laguna, "
    "lfm2, lfm2moe, llama4, longcatflash, mamba, mamba2, marian, mbart, megatronbert, mellum, "
    "mimov2flash, minicpm, minicpm3, minimax, minimaxm3vl, ministral3, mistral3, mistral4, "
    "mllama, modernbert, modernbertdecoder, moshi, mpt, musicgen, musicgenmelody, mvp, nanochat, "
    "nemotron, nemotronh, olmo, olmo2, olmo3, olmohybrid, openaigpt, opt, pegasus, persimmon, "
    "phi, phi3, phi4multimodal, phimoe, plbart, prophetnet, recurrentgemma, reformer, rembert, "
    "roberta, robertaprelayernorm, rocbert, roformer, rwkv, seedoss, smollm3, solaropen, "
    "stablelm, starcoder2, trocr, vaultgemma, whisper, xglm, xlm, xlmroberta, xlmrobertaxl, "
    "xlnet, xlstm, xmod, youtu, zamba, zamba2, zaya";

}  // namespace

bool NamesAnotherModel(std::string_view label) {
  for (const std::string_view task : {"For", "LMHead", "With", "Model", "Decoder"}) {
    label = label.substr(0, label.rfind(task));
  }
  std::string name = absl::AsciiStrToLower(std::string(label));
  std::erase_if(name, [](char symbol) { return !absl::ascii_isalnum(symbol); });
  if (name.ends_with("text")) name.resize(name.size() - std::string_view("text").size());
  return IsListed(name, kOtherModels);
}

}  // namespace conclave::model
