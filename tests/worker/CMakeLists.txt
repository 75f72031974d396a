conclave_test(worker
  SOURCES ../checkpoint/draft_checkpoint.cc cgroup_test.cc
          communicator_test.cc exchange_test.cc fairness_test.cc fixed_state_test.cc
          hashed_model.cc health_test.cc load_progress_test.cc
          matrix_cuts_test.cc memory_test.cc page_log_test.cc page_mover_test.cc
          scheduler_test.cc speculation_test.cc
          shared_copy_test.cc step_graphs_test.cc stepping_test.cc
  LIBRARIES conclave_worker conclave_cuda ${GLOO_LIBRARY} spdlog::spdlog)

add_executable(draft_probe draft_probe.cc)
target_link_libraries(draft_probe PRIVATE conclave_worker conclave_cuda)
