#include "base/version.h"

#include <link.h>

#include <span>

#include "base/arithmetic.h"
#include "base/status.h"

namespace conclave {
namespace {

// The program itself is the first object, so this stops after one.
int FindBuildId(dl_phdr_info* program, size_t /*size*/, void* found) {
  for (const ElfW(Phdr) & segment : std::span(program->dlpi_phdr, program->dlpi_phnum)) {
    if (segment.p_type != PT_NOTE) continue;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* notes = reinterpret_cast<const char*>(program->dlpi_addr + segment.p_vaddr);
    for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= segment.p_memsz;) {
      const auto& note = *reinterpret_cast<const ElfW(Nhdr)*>(notes + at);
      const size_t value = RoundUp<size_t>(at + sizeof note + note.n_namesz, segment.p_align);
      if (note.n_type == NT_GNU_BUILD_ID) {
        *static_cast<std::string_view*>(found) = {notes + value, note.n_descsz};
      }
      at = RoundUp<size_t>(value + note.n_descsz, segment.p_align);
    }
  }
  return 1;
}

}  // namespace

std::string_view BuildId() {
  std::string_view id;
  dl_iterate_phdr(FindBuildId, &id);
  CONCLAVE_CHECK(!id.empty());
  return id;
}

std::string_view Version() { return CONCLAVE_VERSION; }

}  // namespace conclave
