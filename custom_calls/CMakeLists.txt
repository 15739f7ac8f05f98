cmake_minimum_required(VERSION 3.18)
project(specjax LANGUAGES CXX)

option(SPECJAX_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(SPECJAX_DRIVER "Also build the program that tests/cross runs" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0], end='')"
  OUTPUT_VARIABLE JAXLIB_DIR)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(.)
include_directories(SYSTEM "${JAXLIB_DIR}/include")
# The compiler may not fuse a multiply with an add on its own: results must not depend on which
# loop shape it chose. The kernels read the same scratch as words, floats and bfloat16.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno -fno-strict-aliasing)

if(SPECJAX_SANITIZE)
  set(SANITIZERS -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options(${SANITIZERS} -O1 -g1)
  add_link_options(${SANITIZERS})
endif()

file(GLOB ALGORITHMS CONFIGURE_DEPENDS algorithms/*.cc)
add_library(algorithms OBJECT ${ALGORITHMS})

file(GLOB HANDLERS CONFIGURE_DEPENDS handlers/*.cc)
add_library(specjax MODULE ${HANDLERS})
target_link_libraries(specjax PRIVATE algorithms)
# XLA's header is most of a handler's compilation, so all handlers are compiled as one file.
set_target_properties(specjax PROPERTIES SUFFIX ".so" UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

function(add_kernels target source)
  add_library(${target} OBJECT ${source})
  target_compile_options(${target} PRIVATE ${ARGN})
  target_sources(algorithms INTERFACE $<TARGET_OBJECTS:${target}>)
endfunction()

function(add_kernel_set name)
  add_kernels(floats${name} algorithms/simd/kernel_set.cc -DSPECJAX_KERNEL_SET=k${name} ${ARGN})
endfunction()

function(add_quantized_set name)
  # Its loops are unrolled by pragmas, so -O3 would only take longer to compile.
  add_kernels(quantized${name} algorithms/simd/quantized/kernel_set.cc
              -DSPECJAX_QUANTIZED_SET=k${name}Quantized $<$<NOT:$<BOOL:${SPECJAX_SANITIZE}>>:-O2> ${ARGN})
endfunction()

add_kernel_set(Portable)
add_quantized_set(Portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(algorithms PRIVATE SPECJAX_X86)
  add_kernel_set(Avx2 -DSPECJAX_AVX2 -mavx2 -mfma)
  add_quantized_set(Avx2 -DSPECJAX_AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 -DSPECJAX_AVX512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprfchw)
  add_kernel_set(Vnni ${AVX512})
  add_quantized_set(Vnni ${AVX512} -mavx512vnni)
  list(APPEND AVX512 -DSPECJAX_BF16 -mavx512bf16)
  add_kernel_set(Avx512 ${AVX512})
  # A compiler that takes the flag may still have an assembler that lacks the instructions.
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_FLAGS -mamx-bf16)
  check_cxx_source_compiles("int main() { asm volatile(\"tilerelease\"); }" COMPILES_AMX)
  if(COMPILES_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_compile_definitions(algorithms PRIVATE SPECJAX_WITH_AMX)
    add_kernel_set(Amx ${AVX512} -DSPECJAX_AMX -mamx-tile -mamx-bf16)
    target_compile_options(quantizedVnni PRIVATE -DSPECJAX_AMX -mamx-tile -mamx-int8)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_definitions(algorithms PRIVATE SPECJAX_WITH_NEON)
  add_quantized_set(Neon -DSPECJAX_NEON -march=armv8.2-a+dotprod)
endif()

if(SPECJAX_DRIVER)
  add_subdirectory(../tests/cross cross)
endif()

install(TARGETS specjax LIBRARY DESTINATION specjax/_backends)
