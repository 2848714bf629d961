/* Frames, runs, huge pages and references; and what happens when they run out. */
#include "test.h"

static uint64_t taken[RAM_BYTES / PAGE], taken_count, page_cache[8], page_cache_count;

static void test_single_frames(void) {
    uint64_t frame, address;
    uint32_t count;
    void *pointer;
    for (int round = 0; round < 2; round++) {
        OK(fw_frame_alloc(FW_ZEROED, &frame));
        OK(fw_to_virt(frame, &pointer));
        CHECK((uintptr_t)pointer == direct_map + frame && is_filled(pointer, 0, PAGE));
        memset(pointer, 0xcc, PAGE);
        OK(fw_to_phys((char *)pointer + 5, &address));
        CHECK(address == frame + 5);
        OK(fw_frame_free(frame));
    }
    REFUSED(FW_DOUBLE_FREE, frame, fw_frame_free(frame));
    REFUSED(FW_FOREIGN, device_page, fw_frame_free(device_page));
    EXPECT(FW_DOUBLE_FREE, fw_share(frame));

    OK(fw_frame_alloc(FW_MOVABLE, &frame));
    OK(fw_share(frame));
    OK(fw_holders(frame, &count));
    CHECK(count == 2);
    OK(fw_frame_free(frame));
    OK(fw_holders(frame, &count));
    CHECK(count == 1);
    OK(fw_frame_free(frame));
    EXPECT(FW_DOUBLE_FREE, fw_holders(frame, &count));
}

static void test_runs(void) {
    const uint64_t limit = ram_start + 16 * MIB;
    uint64_t run, before = free_frames();
    OK(fw_run_alloc(&(fw_request){5, 2 * PAGE, limit, 8 * PAGE, FW_ON_NODE, 0}, &run));
    CHECK(free_frames() == before - 5 && run + 5 * PAGE <= limit && run % (2 * PAGE) == 0);
    CHECK(run / (8 * PAGE) == (run + 4 * PAGE) / (8 * PAGE));
    REFUSED(FW_WRONG_SIZE, run, fw_run_free(run, 4));
    REFUSED(FW_INTERIOR, run + PAGE, fw_frame_free(run + PAGE));
    EXPECT(FW_BUSY, fw_claim(run, 1));
    OK(fw_run_free(run, 5));
    OK(fw_claim(run, 3));
    OK(fw_run_free(run, 3));
    EXPECT(FW_NO_MEMORY,
           fw_run_alloc(&(fw_request){.frames = 1, .flags = FW_ON_NODE, .node = 1}, &run));

    OK(fw_run_alloc(&(fw_request){.frames = 6, .flags = FW_FRAME_BY_FRAME}, &run));
    OK(fw_frame_free(run + 2 * PAGE));
    REFUSED(FW_DOUBLE_FREE, run + 2 * PAGE, fw_run_free_each(run, 6));
    CHECK(free_frames() == before - 5 && fw_run_free_each(run, UINT64_MAX) != FW_OK);
    OK(fw_run_free_each(run, 2));
    OK(fw_run_free_each(run + 3 * PAGE, 3));

    OK(fw_huge_alloc(2 * MIB, FW_RECLAIMABLE, &run));
    CHECK(run % (2 * MIB) == 0 && free_frames() == before - 512);
    OK(fw_huge_free(run, 2 * MIB));
    REFUSED(FW_DOUBLE_FREE, run, fw_huge_free(run, 2 * MIB));
    EXPECT(FW_NO_MEMORY, fw_huge_alloc(1024 * MIB, 0, &run));
}

static void test_bad_arguments(void) {
    static const fw_request impossible[] = {
        {.frames = 0},
        {.frames = UINT64_MAX},
        {.frames = 1, .align = 3 * PAGE},
        {.frames = 3, .boundary = 2 * PAGE},
        {.frames = 1, .flags = 1u << 31},
        {.frames = 1, .flags = FW_MOVABLE | FW_RECLAIMABLE},
    };
    uint64_t address[2] = {77};
    void *pointer;
    for (size_t at = 0; at < COUNT(impossible); at++)
        EXPECT(FW_BAD_ARGUMENT, fw_run_alloc(&impossible[at], address));
    EXPECT(FW_BAD_ARGUMENT, fw_run_alloc(NULL, address));
    EXPECT(FW_BAD_ARGUMENT, fw_frame_alloc(0, NULL));
    EXPECT(FW_BAD_ARGUMENT, fw_frame_alloc(0, (uint64_t *)((uintptr_t)address + 1)));
    EXPECT(FW_BAD_ARGUMENT, fw_frame_alloc(FW_ON_NODE, address));
    EXPECT(FW_BAD_ARGUMENT, fw_huge_alloc(3 * MIB, 0, address));
    EXPECT(FW_BAD_ARGUMENT, fw_huge_free(0, 100));
    EXPECT(FW_BAD_ARGUMENT, fw_claim(ram_start + 1, 1));
    EXPECT(FW_BAD_ARGUMENT, fw_claim(ram_start, UINT64_MAX));
    EXPECT(FW_BAD_ARGUMENT, fw_holders(0, NULL));
    EXPECT(FW_BAD_ARGUMENT, fw_to_phys(NULL, address));
    /* A 32-bit kernel's image lies in the direct map. */
    EXPECT(FW_NOT_MAPPED, fw_to_phys(IS_32_BIT ? (void *)PAGE : &taken_count, address));
    EXPECT(FW_NOT_MAPPED, fw_to_virt(UINT64_MAX, &pointer));
    CHECK(fw_run_free(UINT64_MAX, UINT64_MAX) != FW_OK && fw_share(UINT64_MAX) != FW_OK);
    CHECK(address[0] == 77);
}

void test_frames(void) {
    test_single_frames();
    test_runs();
    test_bad_arguments();
}

uint64_t evict_page_cache(uint64_t wanted) {
    uint64_t freed = 0;
    for (; freed < wanted && page_cache_count > 0; freed++)
        CHECK(fw_frame_free(page_cache[--page_cache_count]) == FW_OK);
    return freed;
}

/* No hook can be unset, so this one gives nothing where the other may run. */
static uint64_t evict_in_a_handler(uint64_t wanted) {
    return interrupts_unmasked() ? 0 : evict_page_cache(wanted > 0);
}

void test_pressure(void) {
    uint64_t kept, frame;
    void *pointer;
    fw_cache *cache;
    OK(fw_cache_create("early", 100, 0, &cache));
    heard = (struct heard){0};
    fw_set_watermark(1000);
    OK(fw_set_emergency_reserve(4, &kept));
    CHECK(kept == 4);
    while (page_cache_count < COUNT(page_cache))
        OK(fw_frame_alloc(FW_RECLAIMABLE, &page_cache[page_cache_count++]));

    while (fw_frame_alloc(FW_NO_WAIT, &taken[taken_count]) == FW_OK) taken_count++;
    CHECK(free_frames() == 4 && page_cache_count == COUNT(page_cache));
    CHECK(heard.low_memory > 0 && heard.low_memory < 1000 && heard.out_of_memory == 1);
    set_interrupts(false);
    OK(fw_set_hooks(&(fw_hooks){.reclaim_nonblocking = evict_in_a_handler}));
    OK(fw_frame_alloc(0, &taken[taken_count++]));
    set_interrupts(true);
    CHECK(page_cache_count > 0 && page_cache_count < COUNT(page_cache));
    while (fw_frame_alloc(0, &taken[taken_count]) == FW_OK) taken_count++;
    CHECK(page_cache_count == 0);

    /* Failures take the longest way, and so the most stack. */
    EXPECT(FW_NO_MEMORY, fw_frame_alloc(0, &frame));
    void **blocks = NULL, **block;
    for (size_t size = 512000; size >= 1000; size /= 8) {
        while ((block = fw_malloc(size))) *block = blocks, blocks = block;
        MEASURED(fw_malloc(size) == NULL);
    }
    EXPECT(FW_NO_MEMORY, fw_vmalloc(PAGE, &pointer));
    EXPECT(FW_NO_MEMORY, fw_stack_alloc(PAGE, 0, &pointer));
    EXPECT(FW_NO_MEMORY, fw_cache_alloc(cache, &pointer));
    EXPECT(FW_NO_MEMORY, fw_cache_create("late", 8, 0, &cache));
    OK(fw_frame_alloc(FW_CRITICAL, &taken[taken_count++]));
    fw_stats stats;
    OK(fw_get_stats(&stats));
    CHECK(stats.peak_frames >= stats.total_frames - stats.free_frames);

    while ((block = blocks)) blocks = *block, CHECK(fw_free(block) == FW_OK);
    OK(fw_cache_destroy(cache));
    while (taken_count > 0) CHECK(fw_frame_free(taken[--taken_count]) == FW_OK);
    OK(fw_set_emergency_reserve(0, &kept));
    fw_set_watermark(0);
}
