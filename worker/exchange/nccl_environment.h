// The settings that NCCL takes only from the environment. It reads each one once.
#pragma once

#include <string>

namespace conclave::worker {

// It adds variables, so call it before starting threads. NCCL refuses two ranks on one card unless
// they seem to be on different hosts, which `shares_card` arranges.
void PrepareNcclEnvironment(bool shares_card);

// Has NCCL's sockets use the interface of this local address, as the other connections between
// ranks do, unless the user has chosen one. Threads may be running.
void ChooseNcclInterface(const std::string& address);

// The name by which NCCL tells this machine from others.
std::string NcclHost();

}  // namespace conclave::worker
