add_library(edgeattn_bridge MODULE ops.c chain.c team.c bridge.c rows.c linear/op.c linear/scales.c sampling.c)
target_link_libraries(edgeattn_bridge PRIVATE $<$<NOT:$<PLATFORM_ID:Windows>>:m>)

include(CheckSymbolExists)
check_symbol_exists(__x86_64__ "" TARGET_IS_X86_64)

# Only these files are compiled for more than the baseline, and linear/op.c decides which may be entered.
if(TARGET_IS_X86_64)
  set(avx2 -mavx2 -mfma -mf16c -ffp-contract=fast -fno-math-errno)
  set(avx512_vnni ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  foreach(isa avx2 avx512_vnni)
    target_sources(edgeattn_bridge PRIVATE linear/${isa}.c)
    set_source_files_properties(linear/${isa}.c PROPERTIES COMPILE_OPTIONS "${${isa}}")
  endforeach()
  target_sources(edgeattn_bridge PRIVATE sampling_avx2.c)
  set_source_files_properties(sampling_avx2.c PROPERTIES COMPILE_OPTIONS "${avx2}")
endif()
install(TARGETS edgeattn_bridge LIBRARY DESTINATION edgeattn/runtime)
