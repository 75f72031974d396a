# Changes a dependency's sources without writing to them, since other checkouts share them.

find_program(PATCH_PROGRAM patch REQUIRED)

# conclave_patch(PATCH SOURCES OUTPUT) leaves in OUTPUT a patched copy of each file of SOURCES that
# PATCH changes, and nothing else. Configuring fails unless every hunk applies. A copy keeps its
# time while its text is the same, so configuring again compiles nothing again.
function(conclave_patch patch sources output)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${patch})
  file(STRINGS ${patch} names REGEX "^\\+\\+\\+ b/")
  list(TRANSFORM names REPLACE "^\\+\\+\\+ b/([^\t]*).*" "\\1")
  list(REMOVE_DUPLICATES names)

  set(draft ${output}.draft)
  file(REMOVE_RECURSE ${draft})
  foreach(name IN LISTS names)
    cmake_path(GET name PARENT_PATH folder)
    file(COPY ${sources}/${name} DESTINATION ${draft}/${folder} NO_SOURCE_PERMISSIONS)
    file(MAKE_DIRECTORY ${output}/${folder})
  endforeach()
  execute_process(
    COMMAND ${PATCH_PROGRAM} --strip=1 --fuzz=0 --force --no-backup-if-mismatch --input=${patch}
    WORKING_DIRECTORY ${draft} RESULT_VARIABLE status OUTPUT_VARIABLE report ERROR_VARIABLE report)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "${patch} does not apply to ${sources}:\n${report}")
  endif()

  # The copy of a file that is no longer patched would still hide the original.
  file(GLOB_RECURSE stale RELATIVE ${output} ${output}/*)
  list(REMOVE_ITEM stale ${names})
  foreach(name IN LISTS stale)
    file(REMOVE ${output}/${name})
  endforeach()
  foreach(name IN LISTS names)
    file(COPY_FILE ${draft}/${name} ${output}/${name} ONLY_IF_DIFFERENT)
  endforeach()
  file(REMOVE_RECURSE ${draft})
endfunction()
