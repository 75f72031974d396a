# cmake -DLOGS=... -DARCHITECTURES=... -P check_spills.cmake
# Fails if, by ptxas's reports, a kernel spills registers or an architecture was not compiled. The
# kernels are sized for Ampere and Hopper, so a spill on a later card is only shown.

# These are FlashInfer's to tune. Its prefill spills 8 bytes with CUDA 12.9, and its GQA spills in
# tiles that are too large for its launcher to choose on Hopper.
list(FILTER LOGS EXCLUDE REGEX "flashinfer_(gqa|prefill)")

# Most kernels use no instruction that a suffix stands for, and are compiled without it.
string(REGEX REPLACE "[af]" "" unseen "${ARCHITECTURES}")
set(kernels 0)
foreach(log IN LISTS LOGS)
  file(STRINGS ${log} lines)
  foreach(line IN LISTS lines)
    if(line MATCHES "Compiling entry function '.*' for 'sm_([0-9]+)")
      set(architecture ${CMAKE_MATCH_1})
      math(EXPR kernels "${kernels} + 1")
    elseif(line MATCHES "Function properties for (.*)")
      set(function ${CMAKE_MATCH_1})
    elseif(line MATCHES "([0-9]+) bytes spill stores")
      list(REMOVE_ITEM unseen ${architecture})
      if(CMAKE_MATCH_1 GREATER 0)
        set(spill "sm_${architecture} spills ${CMAKE_MATCH_1} bytes in ${function}")
        if(architecture MATCHES "^[89]")
          message(SEND_ERROR ${spill})
        else()
          message(STATUS ${spill})
        endif()
      endif()
    endif()
  endforeach()
endforeach()
if(unseen)
  message(FATAL_ERROR "ptxas reported on no kernel for: ${unseen}")
endif()
message(STATUS "Checked ${kernels} compiled kernels")
