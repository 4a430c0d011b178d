# Examples, benchmarks and tests.

foreach(name sparse_conv sparse_unet)
  add_executable(${name} examples/${name}.c)
  target_link_libraries(${name} PRIVATE Kiln::kiln m)
endforeach()

add_executable(bench_host bench/host.c)
target_link_libraries(bench_host PRIVATE kiln_internal kiln_static)

enable_testing()
pkg_check_modules(Cmocka REQUIRED IMPORTED_TARGET cmocka)
find_program(LUA NAMES lua5.4 lua REQUIRED)
foreach(candidate python3 /usr/bin/python3)
  execute_process(COMMAND ${candidate} -c "import numpy" RESULT_VARIABLE lacks OUTPUT_QUIET ERROR_QUIET)
  if(NOT python AND lacks EQUAL 0)
    set(python ${candidate})
  endif()
endforeach()
if(NOT python)
  message(FATAL_ERROR "The tests need Python 3 with NumPy. -DKILN_DEVELOP=OFF builds without them.")
endif()

# Every test runs in the source folder. One that needs a GPU and finds none exits with 77.
# LeakSanitizer (as of GCC 12) guesses the extent of a loaded library's thread storage, and now and
# then crashes on its guess, unless it is told not to look.
function(kiln_test name)
  add_test(NAME ${name} COMMAND ${ARGN} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES
    SKIP_RETURN_CODE 77 TIMEOUT 900 ENVIRONMENT "KILN=$<TARGET_FILE:kiln_cli>;KILN_DB=/dev/null/unused"
    ENVIRONMENT_MODIFICATION
    "KILN_MODE=unset:;KILN_DB_PATH=unset:;KILN_OP_PATH=unset:;ASAN_OPTIONS=path_list_append:intercept_tls_get_addr=0")
  if(name MATCHES "cuda")
    set_tests_properties(${name} PROPERTIES RESOURCE_LOCK gpu)
  endif()
endfunction()

add_library(test_support STATIC tests/capture.c tests/support.c)
target_link_libraries(test_support PUBLIC kiln_internal kiln_static PkgConfig::Cmocka SQLite::SQLite3)
foreach(name api cuda expr frames interface modes tunedb)
  add_executable(${name}_test tests/${name}_test.c)
  target_link_libraries(${name}_test PRIVATE test_support)
endforeach()

foreach(name cuda expr tunedb)
  kiln_test(${name} ${name}_test)
endforeach()
foreach(device sim cuda)
  foreach(name api frames interface modes)
    kiln_test(${name}.${device} ${name}_test ${device})
  endforeach()
  foreach(name configs primitives)
    kiln_test(${name}.${device} ${python} tests/${name}_test.py ${device})
  endforeach()
endforeach()
foreach(device cpu sim cuda)
  foreach(name conv maps)
    kiln_test(${name}.${device} ${python} tests/${name}_test.py ${device})
  endforeach()
endforeach()
foreach(name command files simulator templates)
  kiln_test(${name} ${python} tests/${name}_test.py)
endforeach()
kiln_test(library ${python} tests/library_test.py)
kiln_test(lua ${LUA} tests/lua_test.lua)
