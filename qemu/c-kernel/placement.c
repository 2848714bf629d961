/* Where frames lie: huge-page reserves, compaction and NUMA nodes; and the data of each frame. */
#include "test.h"

static uint64_t movable[RAM_BYTES / PAGE];

static uint64_t *word_at(uint64_t frame) { return (uint64_t *)(direct_map + frame); }

static void test_huge_reserve(void) {
    uint64_t kept, pages[3];
    EXPECT(FW_BAD_ARGUMENT, fw_set_huge_reserve(MIB, 1, &kept));
    OK(fw_set_huge_reserve(2 * MIB, 2, &kept));
    uint64_t held = take_all_frames();
    CHECK(kept == 2);
    OK(fw_huge_alloc(2 * MIB, 0, &pages[0]));
    OK(fw_huge_alloc(2 * MIB, 0, &pages[1]));
    EXPECT(FW_NO_MEMORY, fw_huge_alloc(2 * MIB, 0, &pages[2]));
    OK(fw_huge_free(pages[0], 2 * MIB));
    EXPECT(FW_NO_MEMORY, fw_frame_alloc(0, &pages[2]));
    OK(fw_set_huge_reserve(2 * MIB, 0, &kept));
    OK(fw_huge_free(pages[1], 2 * MIB));
    free_chain(&held, 0);
}

/* Each frame holds its index in `movable`. */
static bool move(uint64_t from, uint64_t to, void *moves) {
    uint64_t index = *word_at(to) = *word_at(from);
    CHECK(movable[index] == from);
    movable[index] = to;
    ++*(uint64_t *)moves;
    return true;
}

static bool decline(uint64_t from, uint64_t to, void *context) {
    (void)from, (void)to, (void)context;
    return false;
}

/* One frame in 16 stays, all over the RAM. */
static void test_compaction(void) {
    const fw_request huge = {.frames = 512, .align = 2 * MIB};
    uint64_t taken = 0, count = 0, moves = 0, page, free_pages;
    while (fw_frame_alloc(FW_MOVABLE, &movable[taken]) == FW_OK) taken++;
    for (uint64_t at = 0; at < taken; at++) {
        if (movable[at] / PAGE % 16 != 0) CHECK(fw_frame_free(movable[at]) == FW_OK);
        else *word_at(movable[count] = movable[at]) = count, count++;
    }
    EXPECT(FW_BAD_ARGUMENT, fw_compact(1, NULL, NULL, &free_pages));
    EXPECT(FW_NO_MEMORY, fw_run_alloc_compacting(&huge, decline, NULL, &page));
    OK(fw_compact(UINT64_MAX, decline, NULL, &free_pages));
    CHECK(free_pages == 0);

    OK(fw_run_alloc_compacting(&huge, move, &moves, &page));
    CHECK(moves == 512 / 16 && page % (2 * MIB) == 0);
    OK(fw_compact(3, move, &moves, &free_pages));
    CHECK(free_pages == 3);
    OK(fw_compact(UINT64_MAX, move, &moves, &free_pages));
    CHECK(free_pages >= 15);
    OK(fw_huge_free(page, 2 * MIB));
    while (count-- > 0) CHECK(*word_at(movable[count]) == count && fw_frame_free(movable[count]) == FW_OK);
}

void test_reserves_and_compaction(void) {
    test_huge_reserve();
    test_compaction();
}

struct page {
    uint64_t frame, rest[5];
};

void test_frame_data(void) {
    CHECK(!fw_frame_data(ram_start + 8 * MIB));
    EXPECT(FW_BAD_ARGUMENT, fw_frame_data_init(0));
    EXPECT(FW_BAD_ARGUMENT, fw_frame_data_init(PAGE + 1));
    OK(fw_frame_data_init(sizeof(struct page)));
    EXPECT(FW_BAD_ARGUMENT, fw_frame_data_init(8));
    uint64_t held = take_all_frames();
    for (uint64_t frame = held; frame != UINT64_MAX; frame = *word_at(frame)) {
        struct page *page = fw_frame_data(frame + 5);
        CHECK(page && (uintptr_t)page % 16 == 0 && is_filled(page, 0, sizeof *page));
        memset(page, 0xcc, sizeof *page);
        page->frame = frame;
    }
    for (uint64_t frame = held; frame != UINT64_MAX; frame = *word_at(frame))
        CHECK(((struct page *)fw_frame_data(frame))->frame == frame);
    free_chain(&held, 0);
    CHECK(!fw_frame_data(NO_RAM));
}

static uint16_t nearest;

static uint8_t distance(uint16_t from, uint16_t to) { return from == to ? 10 : to == nearest ? 20 : 30; }

/* The halves of `spare` become nodes 2 and 3, and the CPU moves to a node with no memory. */
void test_nodes(fw_region spare) {
    const uint64_t half = spare.size / 2;
    uint64_t gained, run;
    for (uint16_t node = 2; node <= 3; node++)
        OK(fw_add_ram(&(fw_region){spare.start + (node - 2) * half, half, FW_USABLE, node}, &gained));
    OK(fw_set_hooks(&(fw_hooks){.node_distance = distance}));
    home_node = 4;
    for (nearest = 3; nearest >= 2; nearest--) {
        fw_drain();
        OK(fw_run_alloc(&(fw_request){.frames = 100}, &run));
        CHECK((run - spare.start) / half == nearest - 2u);
        MEASURED(fw_frame_data(run) != NULL);
        OK(fw_run_free(run, 100));
    }
    home_node = 0;
}
