#pragma once

namespace conclave::net {

// A gRPC server with its services. It may be destroyed only after the loop has stopped.
class RpcListener {
 public:
  virtual ~RpcListener() = default;
  // Whether a call for a request is open, which it is until its last reply has been sent.
  virtual bool busy() const { return false; }
  // Ends all calls. It blocks, and needs the loop to be running on another thread.
  virtual void Shutdown() = 0;
};

}  // namespace conclave::net
