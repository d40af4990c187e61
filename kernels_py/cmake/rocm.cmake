# The compiler is called directly: CMake's HIP language needs package files that only AMD's own installer ships.
find_program(hipcxx NAMES $ENV{HIPCXX} amdclang++ clang++ NAMES_PER_DIR HINTS "${rocm}/llvm/bin" "${rocm}/bin" NO_CACHE REQUIRED)
find_library(hip_runtime amdhip64 HINTS "${rocm}/lib" NO_CACHE REQUIRED)
string(REGEX MATCHALL "[^; ,]+" architectures "$ENV{PYTORCH_ROCM_ARCH}")
if(NOT architectures)
  set(architectures gfx90a gfx942 gfx1100)
endif()
list(TRANSFORM architectures PREPEND --offload-arch=)
list(TRANSFORM definitions PREPEND -D)

list(FILTER gpu_sources EXCLUDE REGEX "_cub\\.cu$")
foreach(source IN LISTS gpu_sources)
  file(RELATIVE_PATH name "${csrc}" "${source}")
  string(MAKE_C_IDENTIFIER "${name}" stem)
  add_custom_command(
    OUTPUT ${stem}.o
    COMMAND "${hipcxx}" -x hip "--rocm-path=${rocm}" ${architectures} -std=c++20 -O3 -DNDEBUG -fPIC -fvisibility=hidden
            -munsafe-fp-atomics -cuid=${stem} ${path_maps} ${definitions} "-I${csrc}" -MD -MF ${stem}.d -c "${source}" -o ${stem}.o
    DEPENDS "${source}" DEPFILE ${stem}.d COMMENT "Building HIP object ${name}" VERBATIM)
  target_sources(native PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/${stem}.o")
endforeach()
target_link_libraries(native PRIVATE "${hip_runtime}")
