# The examples' artifacts, and tests that run them in stock IREE:
#
#   cmake -B build && cmake --build build && ctest --test-dir build
#
# Another project that adds this folder gets only fusion_mlir_add_artifact().

cmake_minimum_required(VERSION 3.20...3.25)
if(NOT CMAKE_CURRENT_LIST_DIR STREQUAL CMAKE_SOURCE_DIR)
  include("${CMAKE_CURRENT_LIST_DIR}/cmake/FusionMlir.cmake")
  return()
endif()

project(fusion-mlir LANGUAGES NONE)
include(cmake/FusionMlir.cmake)

set(convnet GRAPH examples/burn/convnet.json OPTIONS --shape t0=batch,1,12,12)
set(nbody GRAPH examples/nbody.py FUNCTION acceleration SPECS position=n,3:float64 mass=n:float64)
foreach(example convnet nbody)
  fusion_mlir_add_artifact(${example} ${${example}} TARGETS cpu)
  fusion_mlir_add_artifact(${example}_vmfb ${${example}} EMIT vmfb OUTPUT ${example}.vmfb)
endforeach()

# The environment that has fusion-mlir has NumPy and IREE's tools too.
file(REAL_PATH "${FUSION_MLIR_EXECUTABLE}" command)
cmake_path(GET command PARENT_PATH tools)
find_program(FUSION_MLIR_PYTHON NAMES python3 python HINTS "${tools}" NAMES_PER_DIR REQUIRED)
find_program(IREE_RUN_MODULE iree-run-module HINTS "${tools}" REQUIRED)

enable_testing()
add_test(NAME write_cases
  COMMAND "${FUSION_MLIR_PYTHON}" "${PROJECT_SOURCE_DIR}/cmake/write_cases.py" cases)
set_tests_properties(write_cases PROPERTIES FIXTURES_SETUP cases)

# Runs a module on files of cases/, and passes if what IREE prints matches `verdict`.
function(add_module_test name module inputs expected verdict)
  list(TRANSFORM inputs REPLACE ".+" "--input=@cases/\\0.npy")
  add_test(NAME ${name}
    COMMAND "${IREE_RUN_MODULE}" --module=${module}.vmfb --function=main --device=local-task
      --task_worker_stack_size=2097152 ${inputs} --expected_output=@cases/${expected}.npy
      --expected_f32_threshold=1e-6 --expected_f64_threshold=1e-12 --expected_rtol=0)
  set_tests_properties(${name} PROPERTIES
    FIXTURES_REQUIRED cases PASS_REGULAR_EXPRESSION "${verdict}")
endfunction()

set(matches "\\[SUCCESS\\]")
foreach(n 1 37)
  add_module_test(convnet_${n} convnet images${n} classes${n} "${matches}")
  add_module_test(nbody_${n} nbody "position${n};mass${n}" acceleration${n} "${matches}")
endforeach()
add_module_test(a_wrong_answer_is_noticed nbody "position37;mass37" position37 "\\[FAILED\\]")
add_module_test(sizes_must_fit nbody "position37;mass1" acceleration37 "must have the shape")
