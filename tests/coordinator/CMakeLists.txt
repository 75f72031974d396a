conclave_test(coordinator
  SOURCES cluster_test.cc handover_test.cc recovery_test.cc requests_test.cc routing_test.cc
  LIBRARIES conclave_coordinator)
