# Firmware with no Rust in it. `framewright` is the folder that c/board/build has filled.
cmake_minimum_required(VERSION 3.16)
project(firmware C)

find_package(framewright REQUIRED PATHS framewright NO_DEFAULT_PATH)

set(PROGRAM main CACHE STRING "main, planted or freertos")
add_executable(firmware start.c ${PROGRAM}.c)
target_compile_options(firmware PRIVATE -Wall -Wextra -Werror -g -Os -ffunction-sections -fdata-sections -fno-builtin)
target_link_options(firmware PRIVATE -nostartfiles "-T${CMAKE_CURRENT_SOURCE_DIR}/board.ld" LINKER:--fatal-warnings)

if(PROGRAM STREQUAL freertos)
    # KERNEL is FreeRTOS's source, and APPLICATION that of boards/freertos. PEER is one of its heaps, in place of ours.
    set(port ${KERNEL}/portable/GCC/ARM_CM3)
    target_include_directories(firmware PRIVATE ${APPLICATION} ${KERNEL}/include ${port})
    target_sources(firmware PRIVATE ${APPLICATION}/application.c ${APPLICATION}/settings.c ${port}/port.c
        ${KERNEL}/list.c ${KERNEL}/queue.c ${KERNEL}/tasks.c ${KERNEL}/timers.c)
    if(PEER)
        target_sources(firmware PRIVATE ${KERNEL}/portable/MemMang/${PEER})
        target_compile_definitions(firmware PRIVATE PEER)
    else()
        target_link_libraries(firmware framewright::freertos)
    endif()
else()
    target_link_libraries(firmware framewright::board)
endif()
