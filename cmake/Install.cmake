# What `cmake --install` copies. scripts/package adds the shared libraries to it.

# The libraries of a bundle are in lib/conclave; without that folder the system's are used. An RPATH
# also finds what those libraries need in turn, which the newer RUNPATH does not.
target_link_options(conclave PRIVATE LINKER:--disable-new-dtags)
# Left to rewrite the path at install time, CMake would reserve room for it with empty entries, and
# each of those makes the loader search the working directory.
set_target_properties(conclave PROPERTIES
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "$ORIGIN/../lib/conclave"
  INSTALL_RPATH_USE_LINK_PATH ON)

install(TARGETS conclave RUNTIME DESTINATION bin)
install(DIRECTORY proto/conclave/v1 DESTINATION share/conclave/proto/conclave)
install(DIRECTORY docs DESTINATION share/doc/conclave)
install(FILES LICENSE SECURITY.md DESTINATION share/doc/conclave)
install(FILES README.md CHANGELOG.md DESTINATION share/doc/conclave OPTIONAL)
