// The flags of vLLM and SGLang that are not Conclave's own. docs/switching.md repeats these tables.
#pragma once

#include <span>
#include <string_view>

namespace conclave::cli {

struct PeerFlags {
  // Separated by spaces. "--a" is a switch, "--a=" takes a value, and "--a..." any number of them.
  // A * stands for any text; a name without one is always preferred.
  std::string_view names;
  // For a renamed flag, what it becomes: one of Conclave's, a key of one (--flag.key), a $VARIABLE,
  // or a flag that combinations.h reads. For the others, the reason that the user is given.
  std::string_view text;
  // Values, separated by spaces, with which a renamed or refused flag is ignored instead.
  std::string_view harmless;
};

struct PeerTable {
  std::span<const PeerFlags> renamed;
  std::span<const PeerFlags> refused;  // they would change results, security or the deployment
  std::span<const PeerFlags> ignored;
};

// Empty for a command that the peers lack.
PeerTable PeerTableOf(std::string_view command);

}  // namespace conclave::cli
