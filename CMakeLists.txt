cmake_minimum_required(VERSION 3.24)
project(tokenmill LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
option(TOKENMILL_WERROR "Treat warnings as errors" OFF)
set(TOKENMILL_TIERS "" CACHE STRING "The tiers to build, if not all")

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# A multiply-add is fused only where the source says so, or results would depend on inlining.
set(flags -Wall -Wextra -ffp-contract=off -fno-math-errno $<$<BOOL:${TOKENMILL_WERROR}>:-Werror>)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  csrc/adapters.cpp csrc/bindings.cpp csrc/dry.cpp csrc/exit_deadline.cpp csrc/experts.cpp csrc/mixers.cpp
  csrc/ngram_index.cpp csrc/operations.cpp csrc/program.cpp csrc/sampler.cpp csrc/sampler_bindings.cpp
  csrc/scattered_read.cpp csrc/thread_pool.cpp csrc/tiers.cpp csrc/workspace.cpp)
target_compile_options(_native PRIVATE ${flags})
target_link_libraries(_native PRIVATE Threads::Threads)

# A tier that the compiler is too old for is left out.
include(CheckCXXCompilerFlag)
function(add_tier name)
  if(TOKENMILL_TIERS AND NOT name IN_LIST TOKENMILL_TIERS)
    return()
  endif()
  foreach(flag ${ARGN})
    string(MAKE_C_IDENTIFIER "has${flag}" supported)
    check_cxx_compiler_flag(${flag} ${supported})
    if(NOT ${supported})
      return()
    endif()
  endforeach()
  add_library(tier_${name} OBJECT csrc/kernels/tier.cpp)
  target_compile_definitions(tier_${name} PRIVATE TIER_HEADER="isa/${name}.h" TIER_KERNELS=kernels_${name})
  target_compile_options(tier_${name} PRIVATE ${flags} ${ARGN})
  target_link_libraries(_native PRIVATE tier_${name})
  set_property(SOURCE csrc/tiers.cpp APPEND PROPERTY COMPILE_DEFINITIONS HAS_TIER_${name})
endfunction()

# Slowest first: of an inline function that several tiers share, the linker keeps the first copy.
add_tier(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_tier(avx2 -mavx2 -mfma -mf16c)
  add_tier(avx_vnni -mavx2 -mfma -mf16c -mavxvnni)
  add_tier(avx512_vnni -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_tier(neon_dotprod -march=armv8.2-a+dotprod)
endif()

add_library(vllm SHARED
  csrc/abi/calls.cpp csrc/abi/launch.cpp csrc/abi/params.cpp csrc/abi/vllm.cpp csrc/abi/worker.cpp)
target_compile_definitions(vllm PRIVATE TOKENMILL_VERSION="${SKBUILD_PROJECT_VERSION}")
target_compile_options(vllm PRIVATE ${flags})
target_link_libraries(vllm PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# Its threads may outlive a dlclose, so its code stays mapped.
target_link_options(vllm PRIVATE LINKER:--version-script=${CMAKE_SOURCE_DIR}/csrc/abi/exports.map LINKER:-z,nodelete)
configure_file(csrc/abi/vllm.pc.in vllm.pc @ONLY)

install(TARGETS _native LIBRARY DESTINATION tokenmill/backends/cpu)
install(TARGETS vllm LIBRARY DESTINATION tokenmill/lib)
install(FILES csrc/abi/vllm.h DESTINATION tokenmill/include)
install(FILES ${CMAKE_BINARY_DIR}/vllm.pc DESTINATION tokenmill/lib/pkgconfig)
