conclave_test(net SOURCES event_loop_test.cc LIBRARIES conclave_net conclave_text)
