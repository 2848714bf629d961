/* Processes that run in user mode, and the memory types of drivers. */
#include "test.h"

#define TEXT 0x10000
#define DATA HUGE_PAGE
#define READ_WRITE (FW_PROT_READ | FW_PROT_WRITE)

/* Adds one to the word at `address`, in user mode. */
static fw_status increment(fw_process *process, uintptr_t address) {
    OK(fw_process_activate(process));
    for (;;) {
        struct trap trap = run_user(TEXT, address);
        if (!trap.access) return FW_OK;
        fw_status status;
        MEASURED((status = fw_process_fault(process, trap.address, trap.access), true));
        if (status != FW_OK) return status;
    }
}

static uint64_t word(fw_process *process, uintptr_t address) {
    uint64_t value;
    OK(fw_process_copy_from(process, address, &value, sizeof value));
    return value;
}

static fw_process_stats figures(fw_process *process) {
    fw_process_stats stats;
    OK(fw_process_get_stats(process, &stats));
    return stats;
}

static uintptr_t map(fw_process *process, fw_area area) {
    uintptr_t address;
    OK(fw_process_map(process, &area, &address));
    return address;
}

static fw_process *load(void) {
    fw_process *process;
    OK(fw_process_create(&process));
    map(process, (fw_area){.address = TEXT, .size = 1, .rights = READ_WRITE, .flags = FW_MAP_AT});
    OK(fw_process_copy_to(process, TEXT, user_code, 32));
    OK(fw_process_protect(process, TEXT, 1, FW_PROT_EXEC));
    OK(fw_process_move_break(process, DATA, DATA + HUGE_PAGE + 1));
    return process;
}

void start_processes(void) {
    EXPECT(FW_NOT_STARTED, fw_process_create(&(fw_process *){0}));
    EXPECT((IS_32_BIT ? FW_BUSY : FW_BAD_ARGUMENT), fw_processes_init(direct_map, PAGE));
    OK(fw_processes_init(TEXT, 512 * MIB));
}

static void test_forks(void) {
    fw_process *parent = load(), *child;
    CHECK(increment(parent, DATA) == FW_OK && figures(parent).huge_pages == 1);
    for (int round = 0; round < 40; round++) {
        OK(fw_process_fork(parent, &child));
        CHECK(figures(child).shared_frames == ENTRIES + 1);
        CHECK(increment(child, DATA) == FW_OK && increment(child, DATA + HUGE_PAGE) == FW_OK);
        CHECK(word(child, DATA) == 2 && word(parent, DATA) == 1 && figures(child).huge_pages == 0);
        OK(fw_process_destroy(child));
    }
    REFUSED(FW_DOUBLE_FREE, child, fw_process_destroy(child));
    OK(fw_process_unmap(parent, DATA + PAGE, HUGE_PAGE - PAGE));
    CHECK(increment(parent, DATA + PAGE) == FW_UNMAPPED && increment(parent, TEXT) == FW_FORBIDDEN);
    CHECK(increment(parent, (uintptr_t)&heard) == FW_UNMAPPED);
    MEASURED(fw_processes_compact(UINT64_MAX) > 0);
    CHECK(increment(parent, DATA) == FW_OK && word(parent, DATA) == 2);
    OK(fw_process_activate(NULL));
    OK(fw_process_destroy(parent));
    OK(fw_process_destroy(NULL));
}

static void test_refusals(void) {
    fw_process *process = load();
    char text[4];
    uintptr_t address;
    OK(fw_process_copy_to(process, DATA + HUGE_PAGE, "hello", 6));
    EXPECT(FW_TOO_MANY, fw_process_copy_string(process, DATA + HUGE_PAGE, text, sizeof text));
    OK(fw_process_copy_string(process, DATA + HUGE_PAGE + 2, text, sizeof text));
    CHECK(memcmp(text, "llo", 4) == 0);
    EXPECT(FW_UNMAPPED, fw_process_copy_from(process, direct_map, text, 1));
    EXPECT(FW_UNMAPPED, fw_process_protect(process, TEXT, MIB, 0));
    EXPECT(FW_BAD_ARGUMENT, fw_process_unmap(process, direct_map, PAGE));
    EXPECT(FW_BAD_ARGUMENT, fw_process_fault(process, DATA, 8));
    EXPECT(FW_BAD_ARGUMENT, fw_process_fault(NULL, DATA, FW_PROT_READ));
    fw_area area = {.address = DATA, .size = PAGE, .flags = FW_MAP_AT};
    EXPECT(FW_BUSY, fw_process_map(process, &area, &address));
    area.flags = FW_MAP_SHARED;
    EXPECT(FW_BAD_ARGUMENT, fw_process_map(process, &area, &address));
    area.flags = FW_MAP_OVER;
    OK(fw_process_set_limits(process, &(fw_limits){.areas = 2, .bytes = PAGE}));
    EXPECT(FW_TOO_MANY, fw_process_map(process, &area, &address));
    CHECK(increment(process, DATA) == FW_NO_MEMORY);
    OK(fw_process_set_limits(process, &(fw_limits){.no_huge_pages = true}));
    CHECK(increment(process, DATA) == FW_OK && figures(process).resident_frames == 3);
    OK(fw_process_destroy(process));
}

/* One more frame comes free at each turn, until the call has enough. */
static void test_running_out(void) {
    fw_process *parent = load(), *child;
    uint64_t held = take_all_frames(), turns = 0;
    for (int step = 0; step < 2; turns++) {
        fw_status status = FW_NO_MEMORY;
        if (step == 0) status = increment(parent, DATA);
        else MEASURED((status = fw_process_fork(parent, &child), true));
        CHECK(status == FW_OK || status == FW_NO_MEMORY);
        step += status == FW_OK;
        uint64_t frame = held;
        held = *(uint64_t *)(direct_map + frame);
        OK(fw_frame_free(frame));
    }
    CHECK(turns > (table_levels > 2 ? 6 : 4) && word(child, DATA) == 1);
    free_chain(&held, 0);
    OK(fw_process_destroy(parent));
    OK(fw_process_destroy(child));
}

/* Its first page is a frame, and its second cannot be read. */
struct file {
    fw_pager pager;
    uint64_t frame;
    bool is_dirty, is_open;
};

static int file_page(fw_pager *pager, uint64_t offset, bool writes, uint64_t *frame) {
    struct file *file = (struct file *)pager;
    file->is_dirty |= writes;
    *frame = file->frame;
    return offset == 0 ? fw_share(file->frame) : FW_CORRUPT;
}

static void file_release(fw_pager *pager) { ((struct file *)pager)->is_open = false; }

static void test_objects(void) {
    struct file file = {{file_page, file_release}, 0, false, true};
    fw_process *parent = load(), *child;
    fw_object *objects[3];
    uintptr_t at[3];
    OK(fw_frame_alloc(FW_ZEROED, &file.frame));
    OK(fw_object_anonymous(2 * PAGE, &objects[0]));
    OK(fw_object_paged(&file.pager, 2 * PAGE, READ_WRITE, &objects[1]));
    EXPECT(FW_BAD_ARGUMENT, fw_object_physical(file.frame, PAGE, FW_DEVICE, READ_WRITE, &objects[2]));
    OK(fw_object_physical(file.frame, PAGE, FW_READ_WRITE, FW_PROT_READ, &objects[2]));
    for (int it = 0; it < 3; it++) {
        fw_area area = {0, it < 2 ? 2 * PAGE : PAGE, READ_WRITE, FW_MAP_SHARED, objects[it], 0};
        if (it == 2) {
            EXPECT(FW_FORBIDDEN, fw_process_map(parent, &area, &at[it]));
            area.flags = 0;
        }
        at[it] = map(parent, area);
        OK(fw_object_release(objects[it]));
    }
    OK(fw_process_fork(parent, &child));
    CHECK(word(child, at[1]) == 0 && !file.is_dirty);
    for (int it = 0; it < 3; it++) CHECK(increment(child, at[it]) == FW_OK);
    CHECK(word(parent, at[0]) == 1 && word(parent, at[1]) == 1 && file.is_dirty);
    CHECK(word(parent, at[2]) == 1 && word(child, at[2]) == 2);
    CHECK(increment(child, at[1] + PAGE) == FW_UNAVAILABLE);
    OK(fw_process_destroy(parent));
    CHECK(file.is_open);
    OK(fw_process_destroy(child));
    CHECK(!file.is_open);
    OK(fw_frame_free(file.frame));
}

static void test_memory_types(void) {
    void *block;
    uint64_t run;
    OK(fw_code_alloc(2 * PAGE, &block));
    for (int at = 0; at < 16; at++) ((char *)block)[at] = return_42[at];
    OK(fw_code_seal(block, 16));
    CHECK(((int (*)(void))(uintptr_t)block)() == 42);
    ((volatile char *)block)[PAGE] = 1;
    REFUSED(FW_FOREIGN, block, fw_vm_free(block));
    OK(fw_code_free(block));

    OK(fw_map_framebuffer(NO_RAM, 4 * PAGE, &block));
    OK(fw_vm_free(block));

    const fw_request request = {.frames = 2};
#ifdef __x86_64__
    OK(fw_uncached_alloc(&request, &run));
    CHECK(is_filled((void *)(direct_map + run), 0, 2 * PAGE));
#else
    /* The direct map is made of top-level entries. */
    EXPECT(FW_NOT_SUPPORTED, fw_uncached_alloc(&request, &run));
    OK(fw_run_alloc(&request, &run));
#endif
    EXPECT(FW_WRONG_SIZE, fw_uncached_free(run, 1));
#ifdef __x86_64__
    OK(fw_uncached_free(run, 2));
#else
    OK(fw_run_free(run, 2));
#endif

    OK(fw_huge_alloc(2 * MIB, 0, &run));
    OK(fw_run_split_each(run, 512));
    OK(fw_frame_free(run));
    OK(fw_run_free_each(run + PAGE, 511));
}

void test_processes(void) {
    test_forks();
    test_refusals();
    test_running_out();
    test_objects();
    test_memory_types();
    fw_vm_flush();
}
