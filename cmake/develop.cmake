# Examples, benchmarks and tests.

foreach(name coba microcircuit sparse_conv sparse_unet)
  add_executable(${name} examples/${name}.c)
  target_link_libraries(${name} PRIVATE Kiln::kiln m)
endforeach()
set_property(TARGET coba microcircuit APPEND PROPERTY COMPILE_DEFINITIONS OPS="${PROJECT_SOURCE_DIR}/examples/ops")

foreach(name host lookup start)
  add_executable(bench_${name} bench/${name}.c)
  target_link_libraries(bench_${name} PRIVATE kiln_internal kiln_static)
endforeach()

enable_testing()
pkg_check_modules(Cmocka REQUIRED IMPORTED_TARGET cmocka)
find_program(LUA NAMES lua5.4 lua REQUIRED)
foreach(candidate python3 /usr/bin/python3)
  execute_process(COMMAND ${candidate} -c "import numpy, pytest, sys; print(sys.executable, end='')"
                  RESULT_VARIABLE lacks OUTPUT_VARIABLE path ERROR_QUIET)
  if(NOT python AND lacks EQUAL 0)
    set(python ${path}) # and not its name, since PATH may differ when the tests run
  endif()
endforeach()
if(NOT python)
  message(FATAL_ERROR "The tests need Python 3 with NumPy and pytest. -DKILN_DEVELOP=OFF builds without them.")
endif()

# The sanitizers (as of GCC 12) guess the extent of a loaded library's thread storage from the bytes
# before it, and now and then crash on their guess, unless they are told not to look.
set(test_environment
  KILN_MODE=unset: KILN_DB_LIMIT=unset: KILN_DB_PATH=unset: KILN_OP_PATH=unset:
  ASAN_OPTIONS=path_list_append:intercept_tls_get_addr=0
  TSAN_OPTIONS=path_list_append:intercept_tls_get_addr=0)

# Every test runs in the source folder. One that needs a GPU and finds none exits with 77.
function(kiln_test name)
  add_test(NAME ${name} COMMAND ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES
    SKIP_RETURN_CODE 77 TIMEOUT 900
    ENVIRONMENT "KILN=$<TARGET_FILE:kiln_cli>;KILN_MOCK=$<TARGET_FILE:mock>;KILN_DB=/dev/null/unused;KILN_CUDA_ROOT=${KILN_CUDA_ROOT}"
    ENVIRONMENT_MODIFICATION "${test_environment}")
  if(name MATCHES "cuda")
    set_tests_properties(${name} PROPERTIES RESOURCE_LOCK gpu)
  endif()
endfunction()

file(GENERATE OUTPUT fuse-cases
     CONTENT "#!/bin/sh
export KILN='$<TARGET_FILE:kiln_cli>' PYTHONPATH='${PROJECT_SOURCE_DIR}'
exec '${python}' -m tests.families.fuse.fuse_cases \"$@\"
"
     FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)

# It answers to the driver's name once it is loaded, but no search for that name finds its file.
add_library(mock MODULE tests/mock/driver.c tests/mock/nvrtc.c)
target_link_libraries(mock PRIVATE kiln_internal)
target_link_options(mock PRIVATE LINKER:-soname,libcuda.so.1)
set_target_properties(mock PROPERTIES C_VISIBILITY_PRESET default)

# Sets `name` for a file of tests, and `devices` to those that its line with that pattern names.
function(kiln_read_test file pattern)
  string(REGEX MATCH "([a-z0-9_]+)_test\\.[a-z]+$" matched ${file})
  set(name ${CMAKE_MATCH_1} PARENT_SCOPE)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(STRINGS ${file} line REGEX ${pattern})
  string(REGEX MATCHALL "cpu|sim|cuda" devices "${line}")
  set(devices ${devices} PARENT_SCOPE)
endfunction()

add_library(test_support STATIC tests/support/capture.c tests/support/support.c)
target_link_libraries(test_support PUBLIC kiln_internal kiln_static PkgConfig::Cmocka PkgConfig::SQLite)
file(GLOB_RECURSE c_tests CONFIGURE_DEPENDS tests/*_test.c)
foreach(file ${c_tests})
  kiln_read_test(${file} "Devices: ")
  add_executable(${name}_test ${file})
  target_link_libraries(${name}_test PRIVATE test_support)
  if(NOT devices)
    kiln_test(${name} ${name}_test)
  endif()
  foreach(device ${devices})
    kiln_test(${name}.${device} ${name}_test ${device})
  endforeach()
endforeach()
file(GLOB nvrtc ${NVRTC_INCLUDE}/../lib*/libnvrtc.so.* ${NVRTC_INCLUDE}/../lib/*/libnvrtc.so.*)
list(POP_FRONT nvrtc nvrtc_file)
target_compile_definitions(exit_test PRIVATE REAL_NVRTC="${nvrtc_file}")
target_link_options(injection_test PRIVATE LINKER:--wrap=calloc,--wrap=realloc,--wrap=free)

kiln_test(lua ${LUA} tests/generator/lua_test.lua)

# Sets `added` to the names of the tests.
function(kiln_pytest prefix interpreter)
  foreach(file ${ARGN})
    kiln_read_test(${file} "mark.devices")
    set(command ${interpreter} -m pytest --quiet ${file})
    if(NOT devices)
      kiln_test(${prefix}${name} ${command})
      list(APPEND names ${prefix}${name})
    endif()
    foreach(device ${devices})
      kiln_test(${prefix}${name}.${device} ${command} --device ${device})
      list(APPEND names ${prefix}${name}.${device})
    endforeach()
  endforeach()
  set(added ${names} PARENT_SCOPE)
endfunction()

file(GLOB_RECURSE python_tests CONFIGURE_DEPENDS tests/*_test.py)
file(GLOB installing CONFIGURE_DEPENDS tests/package/*_test.py)
file(GLOB installed CONFIGURE_DEPENDS tests/python/*_test.py)
list(REMOVE_ITEM python_tests ${installing} ${installed})
kiln_pytest("" ${python} ${python_tests})

# Kiln as others get it. `package.wheel` installs it beside PyTorch, for the tests in python/.
if(KILN_PYTHON)
  kiln_pytest(package. ${Python_EXECUTABLE} ${installing})
  kiln_pytest(package. ${Python_EXECUTABLE} ${installed})
  set_tests_properties(package.wheel PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(${added} PROPERTIES FIXTURES_REQUIRED installed)
endif()

# Each starts from the seeds in the tree, and keeps what it finds in the build folder.
if(KILN_FUZZ)
  foreach(name npy problem safetensors text workload)
    add_executable(fuzz_${name} tests/fuzz/${name}.c)
    target_link_libraries(fuzz_${name} PRIVATE kiln_command)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    set(corpus ${PROJECT_BINARY_DIR}/corpus/${name})
    file(MAKE_DIRECTORY ${corpus})
    kiln_test(fuzz.${name} fuzz_${name} -seed=1 -max_total_time=10 -max_len=2048 -dict=tests/fuzz/words.dict
              -artifact_prefix=${corpus}- ${corpus} tests/fuzz/seeds/${name})
    list(APPEND fuzzers fuzz_${name})
  endforeach()
  add_custom_target(fuzzers DEPENDS ${fuzzers})
endif()
