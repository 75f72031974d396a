conclave_test(frontend
  SOURCES cache_directory_test.cc completion_writer_test.cc metrics_test.cc request_memory_test.cc
  LIBRARIES conclave_frontend)
