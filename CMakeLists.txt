cmake_minimum_required(VERSION 3.19)
project(cachekit LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(cachekit_native MODULE src/cachekit/_runtime/cpu/native.cc)
target_compile_features(cachekit_native PRIVATE cxx_std_17)
target_include_directories(cachekit_native SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(cachekit_native PRIVATE Threads::Threads)
set_target_properties(cachekit_native PROPERTIES CXX_VISIBILITY_PRESET hidden SUFFIX ".so")
install(TARGETS cachekit_native LIBRARY DESTINATION cachekit/_runtime/cpu)
