conclave_library(model HEADERS common
  SOURCES
    config.cc describe.cc describe_latents.cc describe_mlps.cc families.cc family_choice.cc
    other_models.cc rope.cc tensor_names.cc unused_settings.cc weight_shapes.cc
  PUBLIC conclave_base
  PRIVATE absl::strings Boost::headers PkgConfig::RE2)
# It runs once, on a config.
target_compile_options(conclave_model PRIVATE -O1)
