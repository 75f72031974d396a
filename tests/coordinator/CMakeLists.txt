conclave_test(coordinator
  SOURCES cluster_test.cc completion_writer_test.cc handover_test.cc
          event_loop_test.cc recovery_test.cc requests_test.cc routing_test.cc request_memory_test.cc
  LIBRARIES conclave_coordinator)
conclave_test(metrics SOURCES metrics_test.cc LIBRARIES conclave_coordinator)
