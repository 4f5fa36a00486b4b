cmake_minimum_required(VERSION 3.18...3.31)
project(jaxattn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT EXISTS "${JAXLIB_DIR}/include/xla/ffi/api/ffi.h")
  message(FATAL_ERROR "jaxattn builds against jaxlib's FFI headers; install jaxlib for ${Python_EXECUTABLE}")
endif()

# The CUDA driver is opened at run time and the kernels are compiled at run time, so no toolkit is needed here.
nanobind_add_module(_ffi STABLE_ABI NOMINSIZE
  ffi/module.cc ffi/plan.cc ffi/cuda_driver.cc ffi/cuda_launcher.cc ffi/cuda_handler.cc)
target_include_directories(_ffi SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(_ffi PRIVATE ${CMAKE_DL_LIBS})

# Metal's kernels too are compiled at run time. The package installs without them if metal-cpp cannot be had.
if(NOT APPLE)
  set(METAL_LEFT_OUT "this is not macOS")
else()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/ffi/metal_cpp.py" "${PROJECT_BINARY_DIR}"
    OUTPUT_VARIABLE METAL_CPP_DIR OUTPUT_STRIP_TRAILING_WHITESPACE
    ERROR_VARIABLE METAL_CPP_ERROR ERROR_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE METAL_CPP_STATUS)
  if(NOT METAL_CPP_STATUS EQUAL 0)
    # It becomes a string literal on the compiler's command line.
    string(REGEX REPLACE "[^A-Za-z0-9 ,.:/_=-]+" " " METAL_LEFT_OUT "metal-cpp is missing: ${METAL_CPP_ERROR}")
    message(WARNING "Building jaxattn without Metal: ${METAL_LEFT_OUT}")
  endif()
endif()
if(DEFINED METAL_LEFT_OUT)
  set_property(SOURCE ffi/module.cc APPEND PROPERTY COMPILE_DEFINITIONS "JAXATTN_METAL_LEFT_OUT=\"${METAL_LEFT_OUT}\"")
else()
  target_sources(_ffi PRIVATE ffi/metal_launcher.cc ffi/metal_handler.cc)
  target_include_directories(_ffi SYSTEM PRIVATE "${METAL_CPP_DIR}")
  target_compile_definitions(_ffi PRIVATE JAXATTN_METAL)
  # Without CoreGraphics, a program with no window may be told that there is no default GPU.
  target_link_libraries(_ffi PRIVATE "-framework Metal" "-framework Foundation" "-framework CoreGraphics")
endif()

install(TARGETS _ffi LIBRARY DESTINATION jaxattn)
install(DIRECTORY kernels_cuda kernels_metal DESTINATION jaxattn)
