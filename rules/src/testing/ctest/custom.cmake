# A CTestCustom.cmake that brings in the project's own, for a CTest that runs outside the build folder.
include(/forge/build/CTestCustom.cmake OPTIONAL)
include(/forge/build/CTestCustom.ctest OPTIONAL)
foreach(forge_commands CTEST_CUSTOM_PRE_TEST CTEST_CUSTOM_POST_TEST)
  if(${forge_commands})
    file(TOUCH ${CMAKE_CURRENT_LIST_DIR}/has_commands)
    list(TRANSFORM ${forge_commands} PREPEND [[/bin/sh -c 'cd /forge/build && exec "$@"' sh ]])
  endif()
endforeach()
