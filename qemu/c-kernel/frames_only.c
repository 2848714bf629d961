/* Takes the place of the starter's main.c: a kernel like xv6, which has eight CPUs and wants only frames. */
#include "kernel.h"

#define CHECK(condition) ((condition) ? (void)0 : (serial_write(#condition, sizeof #condition - 1), machine_exit(false)))

void kernel_main(uint32_t start_info) {
    static fw_region regions[128];
    size_t count = memory_map(start_info, regions, sizeof regions / sizeof *regions);
    const fw_config config = {.direct_map = DIRECT_MAP, .mapped_below = MAPPED_BYTES, .cpus = 8};
    CHECK(fw_init_frames(regions, count, &config) == FW_OK);

    fw_stats stats;
    CHECK(fw_get_stats(&stats) == FW_OK);
    CHECK(stats.free_frames == stats.total_frames && stats.total_frames > (250 << 20) / FW_FRAME_SIZE);
    for (int round = 0; round < 2; round++) {
        uint64_t frame, chain = 0, taken = 0;
        for (; fw_frame_alloc(0, &frame) == FW_OK; taken++, chain = frame) *(uint64_t *)mapped(frame) = chain;
        CHECK(taken == stats.total_frames);
        for (; taken > 0; taken--) {
            frame = chain, chain = *(const uint64_t *)mapped(frame);
            CHECK(fw_frame_free(frame) == FW_OK);
        }
        CHECK(fw_frame_free(frame) == FW_DOUBLE_FREE);
    }
    machine_exit(true);
}
