conclave_library(checkpoint
  SOURCES
    checkpoint.cc dummy_checkpoint.cc dummy_matrices.cc findings.cc fingerprint.cc format_estimate.cc format_summary.cc
    ledger.cc weight_samples.cc

    config.cc describe.cc describe_latents.cc describe_mlps.cc end_tokens.cc families.cc
    family_choice.cc manifest.cc other_models.cc prediction_block.cc rope.cc tensor_names.cc
    text_prefix.cc unused_settings.cc weight_shapes.cc

    exclusions.cc label_check.cc leftovers.cc quantization_labels.cc
    formats/awq_gemm.cc formats/awq_gemv.cc formats/bitsandbytes.cc formats/expert_numbers.cc
    formats/floats.cc
    formats/format.cc formats/fp4.cc formats/gptq.cc formats/input_order.cc formats/marlin.cc
    formats/packed_integers.cc formats/quantized_parts.cc formats/repack.cc formats/scaled_bytes.cc
    formats/scales.cc formats/table.cc formats/unimplemented.cc formats/zero_points.cc

    digest.cc open_file.cc safetensors.cc tensor_store.cc weight_files.cc
    hub.cc hub/cache.cc hub/cached_copy.cc hub/downloader.cc hub/header_copies.cc hub/http.cc
    hub/listing.cc hub/login.cc hub/needed_files.cc hub/partial_blob.cc hub/rate_limit.cc
    hub/repository.cc hub/settings.cc
  PUBLIC conclave_base
  PRIVATE
    absl::cord absl::strings CURL::libcurl OpenSSL::Crypto PkgConfig::RE2 spdlog::spdlog
    Threads::Threads)
