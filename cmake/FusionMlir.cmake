# Builds fusion-mlir artifacts as part of a CMake project. This file needs nothing beside it.
#
#   fusion_mlir_add_artifact(<name> GRAPH <file>
#       [FUNCTION <function> SPECS <x=rows,128:float32>...]   when GRAPH is a Python file
#       [TARGETS <cpu|cuda|vulkan|...>...]
#       [EMIT artifact|vmfb]
#       [CONSTANTS <file>...]
#       [OUTPUT <file>]               <name>.fusion or <name>.vmfb in the build folder by default
#       [OPTIONS <flag>...]           further flags of `fusion-mlir compile`
#       [DEPENDS <file or target>...] what else the graph is made from
#       [EXCLUDE_FROM_ALL])
#
# The target <name> has the path of its file in the property FUSION_MLIR_OUTPUT.

include_guard(GLOBAL)
cmake_policy(VERSION 3.20...3.25)

get_filename_component(_fusion_mlir_python_folder "${Python3_EXECUTABLE}" DIRECTORY)
find_program(FUSION_MLIR_EXECUTABLE fusion-mlir
  HINTS ${_fusion_mlir_python_folder}
  PATHS "${CMAKE_CURRENT_LIST_DIR}/../.venv/bin"
  DOC "The fusion-mlir command")
unset(_fusion_mlir_python_folder)

function(fusion_mlir_add_artifact name)
  cmake_parse_arguments(PARSE_ARGV 1 arg
    "EXCLUDE_FROM_ALL" "GRAPH;FUNCTION;EMIT;OUTPUT" "SPECS;TARGETS;CONSTANTS;OPTIONS;DEPENDS")
  set(caller "fusion_mlir_add_artifact(${name})")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "${caller}: unknown arguments: ${arg_UNPARSED_ARGUMENTS}")
  elseif(NOT arg_GRAPH)
    message(FATAL_ERROR "${caller}: GRAPH <file> is missing")
  elseif(NOT FUSION_MLIR_EXECUTABLE)
    message(FATAL_ERROR
      "${caller}: fusion-mlir was not found; put it on PATH, or set FUSION_MLIR_EXECUTABLE")
  endif()

  if(NOT arg_EMIT OR arg_EMIT STREQUAL "artifact")
    set(suffix fusion)
    set(flags "")
  elseif(arg_EMIT STREQUAL "vmfb")
    set(suffix vmfb)
    set(flags --emit=vmfb)
  else()
    message(FATAL_ERROR "${caller}: EMIT is artifact or vmfb, not ${arg_EMIT}")
  endif()
  if(NOT arg_OUTPUT)
    set(arg_OUTPUT "${name}.${suffix}")
  endif()
  cmake_path(ABSOLUTE_PATH arg_OUTPUT BASE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}" NORMALIZE)
  cmake_path(GET arg_OUTPUT PARENT_PATH folder)

  cmake_path(ABSOLUTE_PATH arg_GRAPH NORMALIZE)
  set(sources "${arg_GRAPH}")
  if(arg_FUNCTION)
    string(APPEND arg_GRAPH ":${arg_FUNCTION}")
  endif()
  foreach(file IN LISTS arg_CONSTANTS)
    cmake_path(ABSOLUTE_PATH file NORMALIZE)
    list(APPEND sources "${file}")
    list(APPEND flags "--constants=${file}")
  endforeach()
  list(TRANSFORM arg_SPECS PREPEND --spec=)
  list(TRANSFORM arg_TARGETS PREPEND --target=)

  # Installing another release rewrites the command's file, and so rebuilds the artifact too.
  add_custom_command(
    OUTPUT "${arg_OUTPUT}"
    COMMAND "${CMAKE_COMMAND}" -E make_directory "${folder}"
    COMMAND "${FUSION_MLIR_EXECUTABLE}" compile "${arg_GRAPH}" -o "${arg_OUTPUT}"
      ${flags} ${arg_SPECS} ${arg_TARGETS} ${arg_OPTIONS}
    DEPENDS ${sources} ${arg_DEPENDS} "${FUSION_MLIR_EXECUTABLE}"
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMENT "Compiling the graph of ${name}"
    VERBATIM)
  if(arg_EXCLUDE_FROM_ALL)
    add_custom_target(${name} DEPENDS "${arg_OUTPUT}")
  else()
    add_custom_target(${name} ALL DEPENDS "${arg_OUTPUT}")
  endif()
  set_target_properties(${name} PROPERTIES FUSION_MLIR_OUTPUT "${arg_OUTPUT}")
endfunction()
