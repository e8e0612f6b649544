cmake_minimum_required(VERSION 3.18)
project(edgeattn LANGUAGES C)

option(EDGEATTN_WERROR "Treat warnings as errors" OFF)
option(EDGEATTN_SANITIZE "Build with ASan and UBSan" OFF)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
# One file name on every system, so that Python needs no table of suffixes.
set(CMAKE_SHARED_MODULE_PREFIX lib)
set(CMAKE_SHARED_MODULE_SUFFIX .so)

include_directories(edgeattn/plugin)
add_compile_options(-Wall -Wextra -Wshadow -Wvla)
if(EDGEATTN_WERROR)
  add_compile_options(-Werror)
endif()
if(EDGEATTN_SANITIZE)
  add_compile_options(-g -O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

add_subdirectory(edgeattn/runtime)
add_subdirectory(plugins/edgeattn_cpu)
install(DIRECTORY kernels_cl/ DESTINATION edgeattn_opencl/kernels)
