cmake_minimum_required(VERSION 3.24)
project(tokenmill LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
option(TOKENMILL_WERROR "Treat warnings as errors" OFF)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# A multiply-add is fused only where the source says so, or results would depend on inlining.
set(flags -Wall -Wextra -ffp-contract=off -fno-math-errno $<$<BOOL:${TOKENMILL_WERROR}>:-Werror>)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  csrc/bindings.cpp csrc/kernels.cpp csrc/program.cpp csrc/sampler.cpp csrc/thread_pool.cpp)
target_compile_options(_native PRIVATE ${flags})
target_link_libraries(_native PRIVATE Threads::Threads)

function(add_tier name)
  add_library(tier_${name} OBJECT csrc/kernels/tier.cpp)
  target_compile_definitions(tier_${name} PRIVATE TIER_HEADER="isa/${name}.h" TIER_KERNELS=kernels_${name})
  target_compile_options(tier_${name} PRIVATE ${flags} ${ARGN})
  target_link_libraries(_native PRIVATE tier_${name})
endfunction()

# The portable tier comes first: of an inline function that several tiers share, the linker keeps the first copy.
add_tier(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_tier(avx2 -mavx2 -mfma -mf16c)
endif()

install(TARGETS _native LIBRARY DESTINATION tokenmill/backends/cpu)
