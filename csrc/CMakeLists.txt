cmake_minimum_required(VERSION 3.24)
project(lightning_pcaug LANGUAGES CXX)

# buildtools/backend.py names an nvcc in CUDACXX, or turns this off.
option(PCAUG_CUDA "Build the CUDA kernels" ON)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# STABLE_ABI takes effect only when wheel.py-api has asked for that component.
nanobind_add_module(_C STABLE_ABI NB_STATIC NOMINSIZE bindings.cpp common/dispatch.cpp emd/cpu.cpp
  emd/bind.cpp edges/bind.cpp neighbours/bind.cpp packed/bind.cpp products/bind.cpp sampling/bind.cpp
  transport/bind.cpp transport/cpu.cpp)
target_link_libraries(_C PRIVATE Threads::Threads)
# Torch's Linux wheels use GCC's OpenMP runtime. Any other would be a second one in the process.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_link_libraries(_C PRIVATE OpenMP::OpenMP_CXX)
endif()

# One source of vector code, compiled once per instruction set; common/dispatch.cpp chooses.
function(add_instruction_set name)
  add_library(simd_${name} OBJECT common/kernels.cpp packed/kernels.cpp)
  target_compile_definitions(simd_${name} PRIVATE PCAUG_ISA=${name})
  target_compile_options(simd_${name} PRIVATE -fno-math-errno -ffp-contract=fast ${ARGN}
    $<$<CXX_COMPILER_ID:GNU>:-fschedule-insns -fsched-pressure>)
  target_link_libraries(_C PRIVATE simd_${name})
endfunction()

# GCC vectorises floor and conditional expressions only if floating-point traps are ruled out.
set_source_files_properties(packed/kernels.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512dq -mavx512vl -mfma)
  target_compile_definitions(_C PRIVATE PCAUG_X86)
endif()

if(PCAUG_CUDA)
  enable_language(CUDA)
  # Machine code serves a whole major generation; the PTX of the last serves future ones.
  if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
    set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
  else()
    set(CMAKE_CUDA_ARCHITECTURES "")
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE known)
    foreach(arch 75 80 90 100 110 120)
      if(known MATCHES "compute_${arch}\n")
        list(APPEND CMAKE_CUDA_ARCHITECTURES ${arch}-real)
        set(newest ${arch})
      endif()
    endforeach()
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${newest}-virtual)
  endif()
  list(JOIN CMAKE_CUDA_ARCHITECTURES " " architectures)
  file(GLOB launchers CONFIGURE_DEPENDS */cuda.cu)
  target_sources(_C PRIVATE ${launchers})
  set_target_properties(_C PROPERTIES
    CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
  # A spill would put the bidding loop's state in slow memory.
  target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0 -Xptxas=--warn-on-spills>)
  target_compile_definitions(_C PRIVATE
    PCAUG_CUDA="CUDA ${CMAKE_CUDA_COMPILER_VERSION} for ${architectures}")
endif()

install(TARGETS _C LIBRARY DESTINATION lightning_pcaug)
