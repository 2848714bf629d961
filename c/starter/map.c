/* The memory map: the loader's, less what that calls usable although it is not. */
#include "kernel.h"

/* The loader's information and the command line may lie in usable RAM: copy what you need before fw_init. */
size_t memory_map(uint32_t start_info, fw_region *regions, size_t room) {
    size_t count = loader_map(start_info, regions, room);
    if (count == 0 || room - count < 3) return 0;
    regions[count++] =
        reserved((uintptr_t)kernel_start - KERNEL_OFFSET, (uintptr_t)kernel_end - KERNEL_OFFSET);
    /* A PC's firmware may write to the first MiB. */
    regions[count++] = reserved(0, START_PAGE);
    regions[count++] = reserved(START_PAGE + FW_FRAME_SIZE, 0x100000);
    return count;
}
