cmake_minimum_required(VERSION 3.21)
file(STRINGS runtime/include/kiln/kiln.h version_line REGEX "define KILN_VERSION")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(Kiln VERSION ${version} LANGUAGES C)

option(KILN_SANITIZE "Build with AddressSanitizer and UBSan, simulated kernels included" OFF)
option(KILN_FUZZ "Build the libFuzzer targets, which takes Clang" OFF)
option(KILN_WERROR "Treat warnings as errors" OFF)
option(KILN_DEVELOP "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(KILN_INSTALL "Have rules to install Kiln and to pack it" ${PROJECT_IS_TOP_LEVEL})
option(KILN_PYTHON "Build the Python package's extension" OFF)
set(KILN_PRETUNED "${PROJECT_SOURCE_DIR}/tunedb/pretuned" CACHE PATH "A folder of winners as text, to install")

get_property(has_configurations GLOBAL PROPERTY GENERATOR_IS_MULTI_CONFIG)
if(PROJECT_IS_TOP_LEVEL AND NOT has_configurations AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# ---- Dependencies ----

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(SQLite REQUIRED IMPORTED_TARGET sqlite3>=3.31)
pkg_check_modules(Jansson REQUIRED IMPORTED_TARGET jansson)
find_path(XXHASH_INCLUDE xxhash.h REQUIRED)
include(cmake/lua.cmake)

# Only CUDA's headers are needed to build. They come from a toolkit, or from NVIDIA's wheels
# unpacked in KILN_CUDA_ROOT.
set(KILN_CUDA_ROOT "" CACHE PATH "A CUDA toolkit, or the nvidia/ folder of its wheels")
set(cuda_places HINTS ${KILN_CUDA_ROOT} ENV CUDA_HOME PATHS /usr/local/cuda)
set(cuda_includes PATH_SUFFIXES include cu13/include cuda_runtime/include cuda_nvrtc/include nvidia/cu13/include)
find_path(CUDA_INCLUDE cudaTypedefs.h ${cuda_places} ${cuda_includes} NO_CACHE)
find_path(NVRTC_INCLUDE nvrtc.h ${cuda_places} ${cuda_includes} NO_CACHE)
if(NOT CUDA_INCLUDE OR NOT NVRTC_INCLUDE)
  message(FATAL_ERROR "Kiln needs the headers of CUDA 12 or later. Set KILN_CUDA_ROOT to a toolkit, or to DIR/nvidia "
                      "after `pip install --target DIR nvidia-cuda-runtime nvidia-cuda-nvrtc`.")
endif()

# Programs in the build tree find the NVRTC beside those headers. DT_RPATH, unlike DT_RUNPATH, also
# serves a dlopen made by a library or by a sanitizer.
get_filename_component(CMAKE_BUILD_RPATH "${NVRTC_INCLUDE}/../lib" ABSOLUTE)
add_link_options(LINKER:--disable-new-dtags)

# ---- Settings ----

set_property(DIRECTORY PROPERTY INCLUDE_DIRECTORIES) # an enclosing project's may have another lua.h
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wformat=2 -Wstrict-prototypes
                    -Wmissing-prototypes -Wno-unused-parameter $<$<BOOL:${KILN_WERROR}>:-Werror>)
if(KILN_SANITIZE)
  add_compile_definitions(KILN_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
endif()
if(KILN_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

# What code needs in order to include the library's own headers.
add_library(kiln_internal INTERFACE)
target_compile_definitions(kiln_internal INTERFACE _GNU_SOURCE)
target_include_directories(kiln_internal INTERFACE . runtime/include)
target_include_directories(kiln_internal SYSTEM INTERFACE ${CUDA_INCLUDE} ${NVRTC_INCLUDE} ${XXHASH_INCLUDE})

# ---- The library ----

add_executable(kiln_embed cmake/embed.c)
target_include_directories(kiln_embed SYSTEM BEFORE PRIVATE ${KilnLua_INCLUDE_DIRS} ${XXHASH_INCLUDE})
target_link_libraries(kiln_embed PRIVATE ${KILN_LUA_ARCHIVE} m)
set(template_root ${PROJECT_SOURCE_DIR}/templates)
file(GLOB_RECURSE templates CONFIGURE_DEPENDS RELATIVE ${template_root} templates/*.lua templates/*.hpp)
list(TRANSFORM templates PREPEND ${template_root}/ OUTPUT_VARIABLE template_files)
add_custom_command(
  OUTPUT templates.c
  COMMAND kiln_embed ${PROJECT_BINARY_DIR}/templates.c ${templates}
  WORKING_DIRECTORY ${template_root}
  DEPENDS kiln_embed ${template_files}
  COMMENT "Embedding templates/")

file(GLOB generator_sources CONFIGURE_DEPENDS generator/*.c)
add_library(kiln_generator OBJECT ${generator_sources} ${PROJECT_BINARY_DIR}/templates.c)
target_link_libraries(kiln_generator PRIVATE kiln_internal Threads::Threads)
set(generator_object ${PROJECT_BINARY_DIR}/generator$<CONFIG>.o)
kiln_link_lua(kiln_generator ${generator_object})

file(GLOB_RECURSE sources CONFIGURE_DEPENDS base/*.c tunedb/*.c runtime/*.c)
set(dependencies PkgConfig::SQLite PkgConfig::Jansson Threads::Threads ${CMAKE_DL_LIBS} m)
add_library(kiln_objects OBJECT ${sources})
target_link_libraries(kiln_objects PRIVATE kiln_internal ${dependencies})

# An installed Kiln finds its files by relative paths, so that its prefix can be moved.
include(GNUInstallDirs)
file(RELATIVE_PATH library_to_data "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_DATADIR}/kiln")
file(RELATIVE_PATH command_to_data "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_DATADIR}/kiln")
set_property(SOURCE runtime/launch/store.c PROPERTY COMPILE_DEFINITIONS
             KILN_LIBRARY_TO_DATA="${library_to_data}" KILN_COMMAND_TO_DATA="${command_to_data}")

add_library(kiln SHARED $<TARGET_OBJECTS:kiln_objects> ${generator_object})
add_library(kiln_static STATIC $<TARGET_OBJECTS:kiln_objects> ${generator_object})
add_library(Kiln::kiln ALIAS kiln)
foreach(library kiln kiln_static)
  add_dependencies(${library} kiln_generator_with_lua)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME kiln)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/runtime/include>)
  target_link_libraries(${library} PRIVATE ${dependencies})
endforeach()
set_target_properties(kiln PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

# ---- The command ----

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.c)
list(FILTER cli_sources EXCLUDE REGEX "/main.c$")
add_library(kiln_command STATIC ${cli_sources})
target_link_libraries(kiln_command PUBLIC kiln_internal kiln_static PkgConfig::Jansson)
add_executable(kiln_cli cli/main.c)
set_target_properties(kiln_cli PROPERTIES OUTPUT_NAME kiln)
target_link_libraries(kiln_cli PRIVATE kiln_command)

if(KILN_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  add_subdirectory(python)
endif()
if(KILN_INSTALL)
  include(cmake/install.cmake)
endif()
if(KILN_DEVELOP)
  include(cmake/develop.cmake)
endif()
