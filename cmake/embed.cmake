# Writes the files below ROOT into OUTPUT as the table that generator/files.h declares.
file(GLOB_RECURSE paths RELATIVE "${ROOT}" "${ROOT}/*.lua" "${ROOT}/*.hpp")
list(SORT paths)
set(arrays "")
set(rows "")
foreach(path IN LISTS paths)
  string(MAKE_C_IDENTIFIER "${path}" name)
  file(READ "${ROOT}/${path}" hex HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
  string(APPEND arrays "static const unsigned char ${name}[] = {${bytes}0};\n")
  string(APPEND rows "    {\"${path}\", (const char *)${name}, sizeof ${name} - 1},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"generator/files.h\"\n\n${arrays}
const struct embedded_file kiln_embedded_files[] = {\n${rows}    {NULL, NULL, 0},\n};\n")
