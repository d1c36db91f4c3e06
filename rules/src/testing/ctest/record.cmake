# The CTestTestfile.cmake with which forge lists a project's tests.
#
# CTest's own listing leaves out some properties, and loses bytes that are not UTF-8. So this file also records each
# call that defines a test, word for word, for `listing.rs`. In the listing, a test's command is its number.
cmake_policy(PUSH)
cmake_policy(VERSION 3.21)
set_property(GLOBAL PROPERTY forge_count 0)
string(ASCII 31 30 31 forge_end)

function(add_test)
  get_property(number GLOBAL PROPERTY forge_count)
  _add_test("${ARGV0}" /bin/sh ${number})
  math(EXPR number "${number} + 1")
  set_property(GLOBAL PROPERTY forge_count ${number})

  set(record "test${forge_end}${ARGC}${forge_end}")
  math(EXPR last "${ARGC} - 1")
  foreach(index RANGE ${last})
    string(APPEND record "${ARGV${index}}${forge_end}")
  endforeach()
  file(APPEND /forge/test/list/calls "${record}")
endfunction()

function(set_tests_properties)
  set(record "properties${forge_end}${ARGC}${forge_end}")
  set(words "")
  math(EXPR last "${ARGC} - 1")
  foreach(index RANGE ${last})
    string(APPEND record "${ARGV${index}}${forge_end}")
    string(APPEND words " \"\${ARGV${index}}\"")
  endforeach()
  file(APPEND /forge/test/list/calls "${record}")
  # Passing on ${ARGV} would split the words that are lists.
  cmake_language(EVAL CODE "_set_tests_properties(${words})")
endfunction()
cmake_policy(POP)

subdirs(/forge/build)

file(WRITE /forge/test/list/resource_spec "${CTEST_RESOURCE_SPEC_FILE}")
# The project's scripts may have set variables, which its tests would inherit.
execute_process(COMMAND /bin/sh -c "export -p | grep -vxFf /tmp/variables" OUTPUT_FILE /forge/test/list/variables)
