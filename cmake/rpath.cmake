# To the build tree's RPATH of a binary that it will install, CMake adds an empty entry, which the loader
# takes for the working directory. So such a binary gets those folders from a linker option instead, and
# they are taken out of the installed copy.

# Follows the install(TARGETS) that puts `target` in `destination`.
function(kiln_install_rpath target destination)
  set(folders ${SQLite_LINK_LIBRARIES} ${Jansson_LINK_LIBRARIES})
  list(FILTER folders INCLUDE REGEX "^/")
  list(TRANSFORM folders REPLACE "/[^/]*$" "")
  list(PREPEND folders ${CMAKE_BUILD_RPATH})
  list(REMOVE_ITEM folders ${CMAKE_C_IMPLICIT_LINK_DIRECTORIES} ${CMAKE_INSTALL_RPATH})
  set_target_properties(${target} PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
  foreach(folder IN LISTS folders)
    target_link_options(${target} PRIVATE "LINKER:-rpath,${folder}")
  endforeach()
  install(CODE "include([[${CMAKE_CURRENT_FUNCTION_LIST_FILE}]])
  kiln_remove_rpath([[${destination}/$<TARGET_FILE_NAME:${target}>]] [[${folders}]])")
endfunction()

# Runs at install time.
function(kiln_remove_rpath file folders)
  if(NOT IS_ABSOLUTE "${file}")
    set(file "${CMAKE_INSTALL_PREFIX}/${file}")
  endif()
  file(READ_ELF "$ENV{DESTDIR}${file}" RPATH rpath)
  list(REMOVE_ITEM rpath ${folders})
  list(JOIN rpath ":" rpath)
  file(RPATH_SET FILE "$ENV{DESTDIR}${file}" NEW_RPATH "${rpath}")
endfunction()
