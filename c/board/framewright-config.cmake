# find_package(framewright PATHS <this folder> NO_CMAKE_FIND_ROOT_PATH)
#
#   framewright::board      the heap, and framewright_errno.c for picolibc, which counts only if the executable links this
#   framewright::freertos   the same, and heap_framewright.c, which is compiled in the target that links this

if(TARGET framewright::board)
    return()
endif()

add_library(framewright::board STATIC IMPORTED)
set_target_properties(framewright::board PROPERTIES
    IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/libframewright_board.a"
    INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}"
    INTERFACE_SOURCES "${CMAKE_CURRENT_LIST_DIR}/framewright_errno.c"
    # The first keeps the archive even if only the C library calls malloc.
    INTERFACE_LINK_OPTIONS "LINKER:--undefined=fw_board_alloc,--gc-sections"
    # pico-sdk would wrap malloc in a mutex, which a handler cannot take, and panic on NULL.
    INTERFACE_COMPILE_DEFINITIONS "PICO_MALLOC_PANIC=0;PICO_USE_MALLOC_MUTEX=0")

add_library(framewright::freertos INTERFACE IMPORTED)
set_target_properties(framewright::freertos PROPERTIES
    INTERFACE_SOURCES "${CMAKE_CURRENT_LIST_DIR}/heap_framewright.c"
    INTERFACE_LINK_LIBRARIES framewright::board)
