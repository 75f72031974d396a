conclave_library(checkpoint HEADERS product
  SOURCES
    checkpoint.cc dummy_checkpoint.cc dummy_matrices.cc end_tokens.cc fingerprint.cc
    format_estimate.cc format_summary.cc weight_samples.cc
    files/config_file.cc files/open_file.cc files/safetensors.cc files/tensor_store.cc
    files/weight_files.cc
    formats/awq_gemm.cc formats/awq_gemv.cc formats/bitsandbytes.cc formats/expert_numbers.cc
    formats/floats.cc formats/format.cc formats/fp4.cc formats/gptq.cc formats/input_order.cc
    formats/marlin.cc formats/packed_integers.cc formats/quantized_parts.cc formats/repack.cc
    formats/row_choice.cc formats/scaled_bytes.cc formats/scales.cc formats/table.cc formats/unimplemented.cc
    formats/zero_points.cc
    hub/cache.cc hub/cached_copy.cc hub/downloader.cc hub/header_copies.cc hub/http.cc hub/hub.cc
    hub/listing.cc hub/login.cc hub/needed_files.cc hub/partial_blob.cc hub/rate_limit.cc
    hub/repository.cc hub/settings.cc
    labels/exclusions.cc labels/label_check.cc labels/quantization_labels.cc
    manifest/ledger.cc manifest/leftovers.cc manifest/manifest.cc manifest/prediction_block.cc
    manifest/text_prefix.cc
  PUBLIC conclave_base conclave_model
  PRIVATE
    absl::cord absl::strings Boost::headers CURL::libcurl OpenSSL::Crypto PkgConfig::RE2 spdlog::spdlog
    Threads::Threads)
