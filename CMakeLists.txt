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

install(TARGETS _ffi LIBRARY DESTINATION jaxattn)
install(DIRECTORY kernels_cuda DESTINATION jaxattn)
