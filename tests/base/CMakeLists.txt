conclave_test(base SOURCES base_test.cc json_text_test.cc memory_budget_test.cc LIBRARIES conclave_base)
