# A program that runs the quantized kernels with no XLA, so that any compiler and CPU can be tried.
add_executable(driver driver.cc)
target_link_libraries(driver PRIVATE algorithms)
set_target_properties(driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}")
if(CMAKE_CROSSCOMPILING)
  target_link_options(driver PRIVATE -static)  # so qemu needs no libraries of the other CPU
else()
  target_sources(driver PRIVATE emulated_amx.cc)
  get_target_property(VNNI quantizedVnni COMPILE_OPTIONS)
  set_source_files_properties(emulated_amx.cc PROPERTIES COMPILE_OPTIONS "${VNNI}")
endif()
