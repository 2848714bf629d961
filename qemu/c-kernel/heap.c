/* The malloc family, and slab caches. */
#include "test.h"

void test_heap(void) {
    static const size_t sizes[] = {0, 24, 1000, 5000, 300000};
    size_t usable;
    uint64_t address;
    fw_stats before, after;
    for (size_t at = 0; at < COUNT(sizes); at++) {
        const size_t size = sizes[at];
        char *block;
        OK(fw_get_stats(&before));
        MEASURED((block = fw_malloc(size)) && (uintptr_t)block % 16 == 0);
        OK(fw_usable_size(block, &usable));
        OK(fw_get_stats(&after));
        CHECK(usable >= size && after.heap_used_bytes == before.heap_used_bytes + usable);
        CHECK(after.heap_held_bytes >= usable);
        OK(fw_to_phys(block, &address));
        memset(block, 0xcc, usable);
        MEASURED((block = fw_realloc(block, 3 * size + 100)) && is_filled(block, 0xcc, size));
        REFUSED(FW_INTERIOR, block + 16, fw_free(block + 16));
        OK(fw_free(block));
        REFUSED(FW_DOUBLE_FREE, block, fw_free(block));
        CHECK(fw_realloc(block, 8) == NULL);

        MEASURED((block = fw_calloc(size, 3)) && is_filled(block, 0, 3 * size));
        OK(fw_free(block));
        MEASURED((block = fw_aligned_alloc(8192, size)) && (uintptr_t)block % 8192 == 0);
        OK(fw_free(block));
    }
    REFUSED(FW_FOREIGN, &usable, fw_free(&usable));
    OK(fw_free(NULL));
    EXPECT(FW_BAD_ARGUMENT, fw_usable_size(NULL, &usable));
    CHECK(!fw_malloc(SIZE_MAX) && !fw_calloc(SIZE_MAX / 2, 3) && !fw_aligned_alloc(48, 8));
    CHECK(!fw_malloc(2 * RAM_BYTES));
    OK(fw_get_stats(&after));
    CHECK(after.heap_failures > before.heap_failures);
}

static void test_a_cache(size_t size, size_t align) {
    static void *objects[100];
    fw_cache *cache, *other;
    fw_cache_stats stats;
    OK(fw_cache_create("thirty-one bytes, the most.....", size, align, &cache));
    OK(fw_cache_create("other", size, align, &other));
    for (size_t at = 0; at < COUNT(objects); at++) {
        OK(fw_cache_alloc(cache, &objects[at]));
        CHECK((uintptr_t)objects[at] % (align ? align : 16) == 0);
        memset(objects[at], at, size);
    }
    OK(fw_cache_get_stats(cache, &stats));
    CHECK(stats.objects == 100 && stats.slot_bytes >= size && stats.frames * PAGE >= 100 * size);
    EXPECT(FW_BUSY, fw_cache_destroy(cache));
    REFUSED(FW_FOREIGN, objects[0], fw_cache_free(other, objects[0]));
    REFUSED(FW_FOREIGN, objects[0], fw_free(objects[0]));
    for (size_t at = 0; at < COUNT(objects); at++) {
        CHECK(is_filled(objects[at], at, size));
        OK(fw_cache_free(cache, objects[at]));
        if (at == 0) REFUSED(FW_DOUBLE_FREE, objects[0], fw_cache_free(cache, objects[0]));
    }
    OK(fw_cache_free(cache, NULL));
    EXPECT(FW_BAD_ARGUMENT, fw_cache_alloc(cache, NULL));
    OK(fw_cache_destroy(cache));
    EXPECT(FW_DOUBLE_FREE, fw_cache_destroy(cache));
    OK(fw_cache_destroy(other));
}

void test_caches(void) {
    fw_cache *cache;
    void *object;
    test_a_cache(1, 1);
    test_a_cache(200, 0);
    test_a_cache(72, 64);
    test_a_cache(10000, PAGE);
    for (size_t vast = (size_t)1 << (IS_32_BIT ? 27 : 32); vast <= SIZE_MAX / 2; vast <<= 1) {
        OK(fw_cache_create("vast", vast - 1, vast & 0x5555555555555555, &cache));
        EXPECT(FW_NO_MEMORY, fw_cache_alloc(cache, &object));
        OK(fw_cache_destroy(cache));
    }
    EXPECT(FW_BAD_ARGUMENT, fw_cache_create(NULL, 8, 8, &cache));
    EXPECT(FW_BAD_ARGUMENT, fw_cache_create("thirty-two bytes, one too many..", 8, 8, &cache));
    EXPECT(FW_BAD_ARGUMENT, fw_cache_create("empty", 0, 8, &cache));
    EXPECT(FW_BAD_ARGUMENT, fw_cache_create("odd", 8, 24, &cache));
    EXPECT(FW_BAD_ARGUMENT, fw_cache_create("vast", SIZE_MAX, 8, &cache));
    EXPECT(FW_BAD_ARGUMENT, fw_cache_alloc(NULL, &object));
    EXPECT(FW_BAD_ARGUMENT, fw_cache_free(NULL, &object));
    EXPECT(FW_BAD_ARGUMENT, fw_cache_get_stats(NULL, &(fw_cache_stats){0}));
    EXPECT(FW_BAD_ARGUMENT, fw_cache_destroy(NULL));
}
