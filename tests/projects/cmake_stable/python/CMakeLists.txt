cmake_minimum_required(VERSION 3.24)
project(cmake_stable CXX)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE TORCH OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(CMAKE_CUDA_ARCHITECTURES 80)
add_library(ops MODULE ../shared/ops.cpp)
if(DEFINED ENV{FORCE_CUDA})
  enable_language(CUDA)
  target_sources(ops PRIVATE ../shared/kernel.cu)
endif()
target_compile_features(ops PRIVATE cxx_std_17)
target_compile_definitions(ops PRIVATE TORCH_TARGET_VERSION=0x020A000000000000)
target_include_directories(ops PRIVATE "${TORCH}/include")
target_link_directories(ops PRIVATE "${TORCH}/lib")
target_link_libraries(ops PRIVATE torch_cpu)
install(TARGETS ops DESTINATION cmake_stable)
