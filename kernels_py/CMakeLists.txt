# Every folder of csrc/ is an operator family: *.cpp is built always, *.cu for CUDA and ROCm, *_cub.cu for CUDA.
cmake_minimum_required(VERSION 3.25)
project(kernels_py LANGUAGES CXX)

set(KERNELS_PY_ACCEL "" CACHE STRING "cpu, cuda or rocm; empty reads the environment")
set(KERNELS_PY_FAMILIES "" CACHE STRING "The folders of csrc/ to build; empty builds all")
option(KERNELS_PY_INPLACE "Copy the library into src/kernels_py, to run from the source tree" OFF)
include(cmake/accelerator.cmake)

# An sdist carries csrc/ inside it; the repository keeps it one level up.
find_path(csrc common/binding.h PATHS csrc ../csrc NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE REQUIRED)
file(REAL_PATH "${csrc}" csrc)
set(families "*")
if(KERNELS_PY_FAMILIES)
  set(families common ${KERNELS_PY_FAMILIES})
endif()
foreach(family IN LISTS families)
  file(GLOB found CONFIGURE_DEPENDS "${csrc}/${family}/*.cpp")
  if(NOT found)
    message(FATAL_ERROR "There is no operator family '${family}' in ${csrc}")
  endif()
  list(APPEND cpu_sources ${found})
  file(GLOB found CONFIGURE_DEPENDS "${csrc}/${family}/*.cu")
  list(APPEND gpu_sources ${found})
endforeach()

# Only torch's headers and libraries are needed, so it is located without being imported.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
# A wheel keeps the headers inside the package; conda keeps them at the top of the prefix.
find_path(torch_headers torch/csrc/stable/c/shim.h PATHS "${torch}/include" "${torch}/../../../../include"
  NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
if(NOT torch OR NOT torch_headers)
  message(FATAL_ERROR "Building needs torch 2.10 or newer (any variant) in ${Python_EXECUTABLE}")
endif()

add_library(native MODULE ${cpu_sources})
set_target_properties(native PROPERTIES
  OUTPUT_NAME kernels_py CXX_SCAN_FOR_MODULES OFF
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON SKIP_BUILD_RPATH ON)
target_include_directories(native PRIVATE "${csrc}")
target_include_directories(native SYSTEM PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${torch_headers}>")
set(definitions KP_WITH_GPU=$<NOT:$<STREQUAL:${accel},cpu>> KP_WITH_CUB=$<STREQUAL:${accel},cuda>)
target_compile_definitions(native PRIVATE
  ${definitions} KP_ACCELERATOR="${accel}" TORCH_TARGET_VERSION=0x020A000000000000)

# No build path reaches the binary. Without contraction into FMA, results are the same on every x86-64.
set(path_maps "-ffile-prefix-map=${csrc}=csrc" "-ffile-prefix-map=${torch_headers}=torch")
set(cpu_flags -std=c++20 ${path_maps} -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd -Wall -Wno-psabi $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)
target_compile_options(native PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${cpu_flags}>")

# libtorch has no symbol that we name, but it is what brings the GPU stream function into scope.
target_link_directories(native PRIVATE "${torch}/lib")
target_link_libraries(native PRIVATE -Wl,--push-state,--no-as-needed -ltorch -ltorch_cpu -Wl,--pop-state)
target_link_options(native PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,noexecstack)

if(NOT accel STREQUAL "cpu")
  include(cmake/${accel}.cmake)
endif()

install(TARGETS native LIBRARY DESTINATION kernels_py)
if(KERNELS_PY_INPLACE)
  add_custom_target(inplace ALL
    COMMAND "${CMAKE_COMMAND}" -E copy_if_different $<TARGET_FILE:native> "${PROJECT_SOURCE_DIR}/src/kernels_py")
endif()
