conclave_library(model HEADERS product
  SOURCES
    describe.cc families.cc family_choice.cc model_tensors.cc other_models.cc unused_settings.cc
    common/config.cc common/declarations.cc common/rope.cc
    sublayers/compressed_attention.cc sublayers/gqa.cc sublayers/mla.cc sublayers/moe.cc
  PUBLIC conclave_base
  PRIVATE absl::strings PkgConfig::RE2)
