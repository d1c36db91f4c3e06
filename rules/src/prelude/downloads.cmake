# What the scripts of FetchContent and ExternalProject do in place of a download: see `analysis/downloads.rs`.

# Sets `result` to the pinned file or folder for the first of `addresses` that has one.
function(forge_find_pinned result addresses rule)
  file(GLOB address_files /forge/downloads/*/address)
  foreach(wanted IN LISTS addresses)
    foreach(address_file IN LISTS address_files)
      file(READ "${address_file}" address)
      if("${address}" STREQUAL "${wanted}")
        get_filename_component(folder "${address_file}" DIRECTORY)
        set(${result} "${folder}/content" PARENT_SCOPE)
        return()
      endif()
    endforeach()
  endforeach()
  list(GET addresses 0 shown)
  string(REGEX REPLACE "://[^/]*@" "://" shown "${shown}")
  # CMake does not wrap a line that starts with a space.
  message(FATAL_ERROR " The project downloads ${shown}, which is not pinned.\n"
                      " Declare it with `${rule}`, and add \"${shown}\": LABEL to the project's `downloads`.")
endfunction()

function(forge_download)
  # Newer versions of CMake put each URL in brackets.
  string(REPLACE "]====] [====[" ";" urls "${forge_urls}")
  string(REGEX REPLACE "^\\[====\\[(.*)\\]====\\]$" "\\1" urls "${urls}")
  forge_find_pinned(pinned "${urls}" http_file)
  if(IS_DIRECTORY "${pinned}")
    message(FATAL_ERROR "`downloads` has a folder for ${forge_file}, and CMake needs the file: use `http_file`.")
  endif()
  if(NOT "${forge_algorithm}" STREQUAL "")
    file(${forge_algorithm} "${pinned}" hash)
    if(NOT "${hash}" STREQUAL "${forge_hash}")
      message(FATAL_ERROR "${forge_file} has the ${forge_algorithm} ${hash}, and the project expects ${forge_hash}.")
    endif()
  endif()
  execute_process(COMMAND "${CMAKE_COMMAND}" -E copy "${pinned}" "${forge_file}" COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(forge_clone)
  forge_find_pinned(pinned "${forge_remote}#${forge_tag}" git_repository)
  file(REMOVE_RECURSE "${forge_folder}")
  file(COPY "${pinned}/" DESTINATION "${forge_folder}")
endfunction()
