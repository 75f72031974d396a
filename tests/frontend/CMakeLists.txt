conclave_test(frontend
  SOURCES completion_writer_test.cc metrics_test.cc request_memory_test.cc
  LIBRARIES conclave_frontend)
