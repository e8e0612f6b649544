cmake_minimum_required(VERSION 3.18)
project(edgeattn LANGUAGES C)

if(MSVC)
  message(FATAL_ERROR "The kernels need GCC's vector extensions: set CC=clang and CMAKE_GENERATOR=Ninja")
endif()

option(EDGEATTN_WERROR "Treat warnings as errors" OFF)
option(EDGEATTN_SANITIZE "Build with ASan and UBSan" OFF)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
# One file name on every system, so that Python needs no table of suffixes.
set(CMAKE_SHARED_MODULE_PREFIX lib)
set(CMAKE_SHARED_MODULE_SUFFIX .so)

include_directories(edgeattn/plugin)
add_compile_options(-Wall -Wextra -Wshadow -Wvla)
if(CMAKE_SYSTEM_NAME MATCHES "Linux|Android")
  # Phones have pages of 4 or 16 KB, and some Arm servers of 64.
  add_link_options(LINKER:-z,max-page-size=65536)
endif()
if(EDGEATTN_WERROR)
  add_compile_options(-Werror)
endif()
if(EDGEATTN_SANITIZE)
  add_compile_options(-g1 -O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

add_subdirectory(edgeattn/ort)
add_subdirectory(edgeattn/text)
add_subdirectory(plugins/edgeattn_cpu)
install(DIRECTORY kernels_cl/ DESTINATION edgeattn_opencl/kernels PATTERN ".*" EXCLUDE)
