cmake_minimum_required(VERSION 3.18)
project(specjax LANGUAGES CXX)

option(SPECJAX_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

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

file(GLOB HANDLERS CONFIGURE_DEPENDS handlers/*.cc)
file(GLOB ALGORITHMS CONFIGURE_DEPENDS algorithms/*.cc)
add_library(specjax MODULE ${HANDLERS} ${ALGORITHMS})
set_target_properties(specjax PROPERTIES SUFFIX ".so" UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
# XLA's header is most of a handler's compilation, so all handlers are compiled as one file.
set_source_files_properties(${HANDLERS} PROPERTIES UNITY_GROUP handlers)

function(add_kernel_set name)
  add_library(${name} OBJECT algorithms/simd/kernel_set.cc)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(specjax PRIVATE ${name})
endfunction()

function(add_quantized_set name)
  add_library(quantized${name} OBJECT algorithms/simd/quantized/kernel_set.cc)
  # Its loops are unrolled by pragmas, so -O3 would only take longer to compile.
  target_compile_options(quantized${name} PRIVATE -DSPECJAX_QUANTIZED_SET=k${name}Quantized
                         $<$<NOT:$<BOOL:${SPECJAX_SANITIZE}>>:-O2> ${ARGN})
  target_link_libraries(specjax PRIVATE quantized${name})
endfunction()

add_kernel_set(portable)
add_quantized_set(Portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(specjax PRIVATE SPECJAX_X86)
  add_kernel_set(avx2 -DSPECJAX_AVX2 -mavx2 -mfma)
  add_quantized_set(Avx2 -DSPECJAX_AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 -DSPECJAX_AVX512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprfchw)
  add_quantized_set(Vnni ${AVX512} -mavx512vnni)
  list(APPEND AVX512 -mavx512bf16)
  add_kernel_set(avx512 ${AVX512})
  # A compiler that takes the flag may still have an assembler that lacks the instructions.
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_FLAGS -mamx-bf16)
  check_cxx_source_compiles("int main() { asm volatile(\"tilerelease\"); }" COMPILES_AMX)
  if(COMPILES_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_compile_definitions(specjax PRIVATE SPECJAX_WITH_AMX)
    add_kernel_set(amx ${AVX512} -DSPECJAX_AMX -mamx-tile -mamx-bf16)
    target_compile_options(quantizedVnni PRIVATE -DSPECJAX_AMX -mamx-tile -mamx-int8)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  target_compile_definitions(specjax PRIVATE SPECJAX_WITH_NEON)
  add_quantized_set(Neon -DSPECJAX_NEON -march=armv8.2-a+dotprod)
endif()

install(TARGETS specjax LIBRARY DESTINATION specjax/_backends)
