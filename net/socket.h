// Waiting for a socket whose bytes a Transport moves.
#pragma once

#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>

#include "net/transport.h"

namespace conclave::net {

using Outcome = Transfer::Outcome;
using Socket = boost::asio::posix::basic_stream_descriptor<boost::asio::io_context::executor_type>;

inline Socket::wait_type WaitAfter(Outcome outcome) {
  return outcome == Outcome::kAwaitsWritable ? Socket::wait_write : Socket::wait_read;
}

}  // namespace conclave::net
