conclave_library(model HEADERS product
  SOURCES
    describe.cc families.cc family_choice.cc model_tensors.cc other_models.cc unused_settings.cc
    common/config.cc common/declarations.cc common/layer_lists.cc common/rope.cc
    makers/deepseek.cc makers/gemma.cc makers/glm.cc makers/others.cc makers/qwen.cc
    sublayers/compressed_attention.cc sublayers/gqa.cc sublayers/linear_attention.cc
    sublayers/mla.cc sublayers/moe.cc sublayers/ngram_embedding.cc sublayers/ngram_hashes.cc
    sublayers/shared_entries.cc sublayers/token_indexer.cc
  PUBLIC conclave_base
  PRIVATE absl::int128 absl::strings PkgConfig::RE2)
