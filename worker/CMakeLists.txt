# A program that uses this also links conclave_cuda, or the harness's build of the same sources.
conclave_library(worker HEADERS product
  SOURCES
    engine.cc group_member.cc preloader.cc session.cc step_loop.cc worker.cc
    backend/backend.cc backend/cpu_backend.cc backend/memory_rules.cc backend/nvidia_driver.cc
    cache/cache_budget.cc cache/cache_journal.cc cache/cache_layout.cc cache/cache_manager.cc
    cache/cache_storage.cc cache/page_pool.cc cache/slot_storage.cc
    exchange/gloo_communicator.cc exchange/host_exchange.cc exchange/nccl_buffers.cc
    exchange/nccl_environment.cc exchange/row_exchange.cc exchange/solo_communicator.cc
    guidance/grammar_service.cc guidance/guide.cc
    health/monitor.cc health/peer_probe.cc health/pulse.cc health/step_tally.cc
    host/cgroup.cc host/host.cc host/shared_copy.cc
    layers/compressed_attention.cc layers/compressed_entries.cc layers/dense_mlp.cc layers/dspark.cc
    layers/gqa.cc layers/latent_gqa.cc layers/linear_attention.cc layers/mla.cc layers/moe.cc
    layers/ngram_embedding.cc layers/pass_input.cc layers/residual.cc layers/token_indexer.cc
    link/coordinator_link.cc link/inbox.cc
    memory/memory_advice.cc memory/memory_plan.cc
    plan/verifier.cc
    runner/layer_stack.cc runner/output_head.cc runner/plan_sender.cc runner/runner.cc
    runner/step_graphs.cc runner/workspace.cc
    scheduler/batch.cc scheduler/prefill_pace.cc scheduler/scheduler.cc scheduler/sequence.cc
    scheduler/step_divider.cc scheduler/step_writer.cc
    speculation/drafter.cc speculation/ngram.cc
    tiers/cache_tiers.cc tiers/disk_log.cc tiers/host_log.cc tiers/page_log.cc tiers/page_mover.cc
    tiers/tier_setup.cc tiers/trays.cc
    weights/expert_load.cc weights/expert_shard.cc weights/host_tables.cc weights/load_progress.cc
    weights/matrix_cuts.cc weights/matrix_reader.cc weights/replicated_weights.cc
  PUBLIC
    absl::flat_hash_map absl::hash conclave_base conclave_checkpoint conclave_grammar conclave_kernels
    conclave_proto
  PRIVATE
    absl::strings Boost::headers conclave_rpc conclave_text ${CMAKE_DL_LIBS} ${GLOO_LIBRARY}
    PkgConfig::XXHASH spdlog::spdlog Threads::Threads)

if(CONCLAVE_HAS_CUDA)
  target_sources(conclave_worker PRIVATE
    backend/cuda_backend.cc backend/library_admission.cc backend/trial_process.cc
    exchange/nccl_exchange.cc exchange/nccl_links.cc exchange/side_stream.cc)
  target_link_libraries(conclave_worker PRIVATE conclave_cuda_headers)
else()
  target_sources(conclave_worker PRIVATE backend/no_cuda_backend.cc)
endif()
