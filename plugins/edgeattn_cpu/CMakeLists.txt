# One library holds every instruction set of its architecture. Only the files in isa/ are compiled for
# more than the baseline, and detect.c decides at run time which of them may be entered.
add_library(edgeattn_cpu MODULE kernels/attend.c kernels/detect.c kernels/linear.c kernels/matmul.c
            kernels/program.c kernels/recurrent.c kernels/threads.c kernels/isa/portable.c)

function(add_isa name)
  target_sources(edgeattn_cpu PRIVATE kernels/isa/${name}.c)
  set_source_files_properties(kernels/isa/${name}.c PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

include(CheckSymbolExists)
check_symbol_exists(__x86_64__ "" TARGET_IS_X86_64)
check_symbol_exists(__aarch64__ "" TARGET_IS_AARCH64)
set(EDGEATTN_EMULATE_AVX512 "" CACHE PATH "For tests: a folder whose immintrin.h emulates AVX-512")

if(TARGET_IS_X86_64)
  set(avx2 -mavx2 -mfma -mf16c)
  add_isa(avx2 ${avx2})
  if(EDGEATTN_EMULATE_AVX512)
    add_isa(avx512_vnni ${avx2} -Wno-psabi -isystem ${EDGEATTN_EMULATE_AVX512})
    target_compile_definitions(edgeattn_cpu PRIVATE EDGEATTN_EMULATE_AVX512)
  else()
    # With partial redundancy elimination, GCC keeps each sum in two registers and copies between them.
    add_isa(avx512_vnni ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni
            $<$<C_COMPILER_ID:GNU>:-fno-tree-pre>)
  endif()
elseif(TARGET_IS_AARCH64)
  # GCC hoists loads before it allocates registers, and then has too few left for a tile.
  target_compile_options(edgeattn_cpu PRIVATE $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_isa(neon)
  add_isa(neon_dotprod -march=armv8.2-a+dotprod)
  add_isa(neon_i8mm -march=armv8.2-a+i8mm)
endif()

# Fused multiply-adds, but no -ffast-math: the kernels count on infinities, NaN and exact rounding.
target_compile_options(edgeattn_cpu PRIVATE -ffp-contract=fast -fno-math-errno -fno-trapping-math)
# The portable set has no fused primitive, and the compiler's own choice could differ from tile to tile.
set_source_files_properties(kernels/isa/portable.c PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
# A row is a few vectors, which a loop copies sooner than a call to memcpy does.
target_compile_options(edgeattn_cpu PRIVATE $<$<C_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns>)
find_package(Threads REQUIRED)
target_link_libraries(edgeattn_cpu PRIVATE Threads::Threads $<$<NOT:$<PLATFORM_ID:Windows>>:m>)
install(TARGETS edgeattn_cpu LIBRARY DESTINATION edgeattn_cpu)
