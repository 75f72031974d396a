# A program that uses this also links conclave_cuda, or the harness's build of the same sources.
conclave_library(worker
  SOURCES
    backend/backend.cc
    backend/cpu_backend.cc
    backend/memory_rules.cc
    backend/nvidia_driver.cc
    cache/block_hash.cc
    cache/cache_budget.cc
    cache/cache_layout.cc
    cache/cache_manager.cc
    cache/page_pool.cc
    cgroup.cc
    coordinator_link.cc
    engine.cc
    exchange/gloo_communicator.cc
    exchange/host_exchange.cc
    exchange/local_exchange.cc
    exchange/nccl_buffers.cc
    exchange/nccl_environment.cc
    exchange/solo_communicator.cc
    group_member.cc
    guidance/grammar_service.cc
    guidance/guide.cc
    health/monitor.cc
    health/peer_probe.cc
    health/pulse.cc
    health/step_tally.cc
    host.cc
    inbox.cc
    memory_advice.cc
    memory_plan.cc
    model/cache_storage.cc
    model/expert_load.cc
    model/expert_shard.cc
    model/forward_pass.cc
    model/latent_attention.cc
    model/latent_weights.cc
    model/load_progress.cc
    model/matrix_cuts.cc
    model/matrix_reader.cc
    model/output_head.cc
    model/pass_input.cc
    model/replicated_weights.cc
    model/step_graphs.cc
    model/weight_loader.cc
    model/workspace.cc
    outbox.cc
    preloader.cc
    scheduler/batch.cc
    scheduler/prefill_pace.cc
    scheduler/scheduler.cc
    scheduler/sequence.cc
    scheduler/step_divider.cc
    session.cc
    speculation/block_drafts.cc
    speculation/drafter.cc
    speculation/ngram.cc
    speculation/verifier.cc
    worker.cc
  PUBLIC
    absl::flat_hash_map absl::hash conclave_base conclave_checkpoint conclave_grammar conclave_kernels
    conclave_proto
  PRIVATE conclave_rpc ${CMAKE_DL_LIBS} ${GLOO_LIBRARY} OpenSSL::Crypto spdlog::spdlog Threads::Threads)

if(CONCLAVE_HAS_CUDA)
  target_sources(conclave_worker PRIVATE
    backend/cuda_backend.cc exchange/nccl_exchange.cc exchange/side_stream.cc)
  target_link_libraries(conclave_worker PRIVATE conclave_cuda_headers)
else()
  target_sources(conclave_worker PRIVATE backend/no_cuda_backend.cc)
endif()
