cmake_minimum_required(VERSION 3.18)
project(specjax LANGUAGES CXX)

option(SPECJAX_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0], end='')"
  OUTPUT_VARIABLE JAXLIB_DIR)

file(GLOB SOURCES CONFIGURE_DEPENDS handlers/*.cc algorithms/*.cc)
add_library(specjax MODULE ${SOURCES})
set_target_properties(specjax PROPERTIES
  CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden SUFFIX ".so")
target_include_directories(specjax PRIVATE .)
target_include_directories(specjax SYSTEM PRIVATE "${JAXLIB_DIR}/include")
# The compiler may not fuse a multiply with an add on its own: results must not depend on which
# loop shape it chose.
target_compile_options(specjax PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno)

if(SPECJAX_SANITIZE)
  set(SANITIZERS -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(specjax PRIVATE ${SANITIZERS} -O1 -g1)
  target_link_options(specjax PRIVATE ${SANITIZERS})
endif()

install(TARGETS specjax LIBRARY DESTINATION specjax/ops)
