/* Starts the library, runs each test on one CPU and then on the other, and then works on both. */
#include "test.h"

#define LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_SEQ_CST)
#define STORE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_SEQ_CST)

__attribute__((aligned(16))) char second_stack[STACK_BYTES];
struct heard heard;
uint16_t home_node;

static void (*second_cpu_work)(void);
static uint32_t is_interrupted[2];
static fw_region ramdisk, other_nodes;
static fw_cache *shared_cache;
static void *mailbox[2];
static uint64_t shared_frame;
static char printed[8192];
static size_t printed_length;

uint32_t this_cpu(void) {
    volatile char local = 0;
    return (uintptr_t)&local - (uintptr_t)second_stack < STACK_BYTES;
}

/* Stands in for the handler of an inter-processor interrupt: every waiting loop calls it. */
static void serve_flushes(void) {
    if (__atomic_exchange_n(&is_interrupted[this_cpu()], 0, __ATOMIC_SEQ_CST)) fw_vm_serve();
}

bool interrupt_cpu(uint32_t cpu) {
    STORE(is_interrupted[cpu], 1);
    return true;
}

void second_cpu_main(void) {
    fw_enable_write_combining();
    set_interrupts(true);
    for (;; serve_flushes()) {
        void (*work)(void) = LOAD(second_cpu_work);
        if (work) work(), STORE(second_cpu_work, NULL);
    }
}

static void wait_for_second_cpu(void) {
    while (LOAD(second_cpu_work)) serve_flushes();
}

static uint16_t this_node(void) { return home_node; }
static bool may_block(void) { return true; }
static size_t this_task(void) { return this_cpu(); }
static void on_low_memory(uint64_t free) { heard.low_memory = free; }
static void on_out_of_memory(uint64_t wanted, uint64_t free) {
    (void)free, heard.out_of_memory = wanted;
}
static void on_bad_free(fw_status why, uint64_t at) {
    heard.bad_free = why, heard.bad_address = at;
}

static void on_print(const char *text, size_t length) {
    serial_write(text, length);
    while (length-- > 0 && printed_length < sizeof printed) printed[printed_length++] = *text++;
}

/* Whether the library has printed `text` since the last call. */
bool has_printed(const char *text) {
    size_t length = printed_length;
    printed_length = 0;
    return contains(printed, length, text);
}

static const fw_hooks hooks = {
    .cpu_id = this_cpu,
    .cpu_node = this_node,
    .may_block = may_block,
    .task_id = this_task,
    .yield_now = serve_flushes,
    .print = on_print,
    .bad_free = on_bad_free,
    .low_memory = on_low_memory,
    .out_of_memory = on_out_of_memory,
    .reclaim = evict_page_cache,
};

static fw_stats stats(void) {
    fw_stats stats;
    CHECK(fw_get_stats(&stats) == FW_OK);
    return stats;
}

uint64_t free_frames(void) {
    fw_drain();
    return stats().free_frames;
}

static void test_before_the_start(const fw_region *regions, size_t count) {
    const fw_config config = {.direct_map = direct_map};
    const fw_region unknown = {ram_start, MIB, 7, 0}, reserved = {ram_start, MIB, FW_RESERVED, 0};
    uint64_t number;
    void *pointer;
    EXPECT(FW_BAD_ARGUMENT, fw_report());
    test_interrupts_need_cpu_ids();
    OK(fw_set_hooks(&hooks));
    EXPECT(FW_NOT_STARTED, fw_frame_alloc(0, &number));
    EXPECT(FW_NOT_STARTED, fw_to_virt(ram_start, &pointer));
    EXPECT(FW_NOT_STARTED, fw_reclaim(FW_ACPI_RECLAIMABLE, &number));
    EXPECT(FW_NOT_STARTED, fw_claim(ram_start, 1));
    EXPECT(FW_BAD_ARGUMENT, fw_init(NULL, count, &config));
    EXPECT(FW_BAD_ARGUMENT, fw_init(regions, count, NULL));
    EXPECT(FW_BAD_ARGUMENT, fw_init(&unknown, 1, &config));
    EXPECT(FW_BAD_ARGUMENT, fw_init(regions, count, &(fw_config){.direct_map = direct_map + 8}));
    EXPECT(FW_TOO_MANY, fw_init(regions, FW_MAX_REGIONS + 1, &config));
    EXPECT(FW_NOT_STARTED, fw_set_huge_reserve(2 * MIB, 1, &number));
    EXPECT(FW_BAD_ARGUMENT, fw_init_frames(&(fw_region){ram_start, MIB, 7, 0}, 1, &config));
    EXPECT(FW_NO_MEMORY, fw_init(&reserved, 1, &config));
    CHECK(has_printed("no usable whole frame"));
}

/* Starts on the longest map that is allowed, with 48 MiB mapped and three ranges kept for later. */
static void start(const fw_region *machine, size_t count) {
    static fw_region regions[FW_MAX_REGIONS];
    for (size_t at = 0; at < FW_MAX_REGIONS; at++) regions[at] = machine[at % count];
    regions[count] = (fw_region){ram_start + 16 * MIB, MIB, fw_kind_from_limine(5), 0};
    regions[count + 1] = ramdisk = (fw_region){ram_start + 20 * MIB, 4 * MIB, FW_RESERVED, 0};
    regions[count + 2] = other_nodes = (fw_region){ram_start + 24 * MIB, 4 * MIB, FW_RESERVED, 0};
    void *pointer, *early = fw_malloc(100);
    const uint64_t ceiling = ram_start + 48 * MIB;
    OK(fw_init(regions, FW_MAX_REGIONS, &(fw_config){direct_map, ceiling, 2}));

    uint64_t frame, before = stats().total_frames;
    EXPECT(FW_NOT_MAPPED, fw_to_virt(ceiling, &pointer));
    const uint32_t flags[] = {0, FW_MOVABLE | FW_MAPPED, FW_MOVABLE, FW_ANYWHERE};
    for (size_t at = 0; at < COUNT(flags); at++) {
        OK(fw_frame_alloc(flags[at], &frame));
        CHECK((frame < ceiling) == (at < 2));
        OK(fw_frame_free(frame));
    }
    OK(fw_raise_ceiling(UINT64_MAX));
    OK(fw_to_virt(ceiling, &pointer));
    EXPECT((IS_32_BIT ? FW_OK : FW_NOT_MAPPED), fw_to_phys(early, &frame));
    OK(fw_free(early));

    uint64_t gained;
    OK(fw_reclaim(FW_BOOTLOADER_RECLAIMABLE, &gained));
    CHECK(gained == MIB / PAGE && stats().total_frames == before + gained);
    EXPECT(FW_FOREIGN, fw_claim(ramdisk.start, 1));
    EXPECT(FW_BAD_ARGUMENT, fw_add_ram(&ramdisk, &gained));
    ramdisk.kind = FW_USABLE;
    OK(fw_add_ram(&ramdisk, &gained));
    CHECK(gained > 1000 && gained <= 1024);
}

/* Frame 0 is RAM only on a PC. */
static void test_address_0(void) {
    uint64_t frame = 1;
    OK(fw_run_alloc(&(fw_request){.frames = 1, .below = PAGE}, &frame));
    CHECK(frame == 0);
    EXPECT(FW_NO_MEMORY, fw_run_alloc(&(fw_request){.frames = 1, .below = PAGE}, &frame));
    OK(fw_frame_free(0));
}

static void test_the_start_is_not_repeated(void) {
    uint64_t gained = 1;
    /* Every later test needs the hooks that this does not name. */
    OK(fw_set_hooks(&(fw_hooks){.cpu_id = this_cpu}));
    EXPECT(FW_BAD_ARGUMENT, fw_set_hooks(NULL));
    EXPECT(FW_ALREADY_STARTED, fw_init(&ramdisk, 1, &(fw_config){0}));
    EXPECT(FW_ALREADY_STARTED, fw_init_frames(&ramdisk, 1, &(fw_config){0}));
    OK(fw_raise_ceiling(0));
    EXPECT(FW_BAD_ARGUMENT, fw_reclaim(FW_RESERVED, &gained));
    OK(fw_reclaim(FW_BOOTLOADER_RECLAIMABLE, &gained));
    CHECK(gained == 0);
    EXPECT(FW_BAD_ARGUMENT, fw_add_ram(NULL, &gained));
    CHECK(fw_kind_from_e820(1) == FW_USABLE && fw_kind_from_e820(12) == FW_RESERVED);
    CHECK(fw_kind_from_e820(4) == FW_ACPI_NVS && fw_kind_from_e820(5) == FW_BAD_RAM);
    const uint64_t write_back = 8, special_purpose = 1 << 18, runtime = (uint64_t)1 << 63;
    CHECK(fw_kind_from_uefi(7, write_back | 7) == FW_USABLE);
    CHECK(fw_kind_from_uefi(4, write_back) == FW_BOOTLOADER_RECLAIMABLE);
    CHECK(fw_kind_from_uefi(7, 7) == FW_RESERVED);
    CHECK(fw_kind_from_uefi(7, write_back | special_purpose) == FW_RESERVED);
    CHECK(fw_kind_from_uefi(7, write_back | runtime) == FW_RESERVED);
    CHECK(fw_kind_from_limine(0) == FW_USABLE && fw_kind_from_limine(2) == FW_ACPI_RECLAIMABLE);
    CHECK(memcmp(fw_status_text(FW_DOUBLE_FREE), "double free", 12) == 0);
    CHECK(memcmp(fw_status_text(-1), "unknown status", 15) == 0);
}

static void test_reports(void) {
    uint64_t frame;
    for (int unmasked = 0; unmasked <= 1; unmasked++) {
        set_interrupts(unmasked);
        OK(fw_frame_alloc(0, &frame));
        OK(fw_frame_free(frame));
        CHECK(interrupts_unmasked() == unmasked);
    }
    /* The frames went to this CPU's cache, not to the other's. The small library has none. */
    fw_drain_cpu(!this_cpu());
    uint64_t cached = stats().cached_frames;
    for (int tick = 0; tick < 3; tick++) MEASURED((fw_tick(), true));
    CHECK(NO_CACHES ? cached == 0 : stats().cached_frames < cached);
    OK(fw_frame_alloc(0, &frame));
    OK(fw_frame_free(frame));
    MEASURED((fw_drain_cpu(this_cpu()), stats().cached_frames == 0));

    EXPECT(FW_BAD_ARGUMENT, fw_get_stats(NULL));
    CHECK(stats().bad_frees > 0 && stats().metadata_bytes > 0);
    OK(fw_report());
    CHECK(has_printed("\nshared  "));

    /* debug.c runs on the library that has them. */
    const fw_status answers[] = {fw_debug_check(),          fw_debug_mark(),   fw_debug_leaks(false),
                                 fw_debug_walk(NULL, NULL), fw_debug_guard(1), fw_debug_fault(0, 0)};
    for (size_t at = 0; at < COUNT(answers); at++) CHECK(answers[at] == FW_NOT_SUPPORTED);
}

static void check_nothing_leaked(uint64_t before) {
    OK(fw_validate());
    if (free_frames() + tables_made == before) return;
    fw_report();
    CHECK(!"the frames are back");
}

static void test_everything(void) {
    static void (*const tests[])(void) = {
        test_the_start_is_not_repeated,
        test_frames,
        test_pressure,
        test_reserves_and_compaction,
        test_heap,
        test_caches,
        test_reports,
        test_space,
        test_failing_each_call,
        test_processes,
    };
    /* The others look into the page tables, or do not use them. */
    for (size_t at = READY_MADE_TABLES ? COUNT(tests) - 1 : 0; at < COUNT(tests); at++) {
        uint64_t before = free_frames() + tables_made;
        tests[at]();
        check_nothing_leaked(before);
    }
}

/* Each CPU frees what the other allocated, while both share one frame and one cache. */
static void work_together(void) {
    const int mark = 1 + this_cpu();
    for (size_t round = 0; round < 4000; round++, serve_flushes()) {
        size_t size = 8 + round * 37 % 6000;
        uint64_t frame, *block = fw_malloc(8 + size);
        void *object, *page, *scattered = NULL;
        CHECK(block && fw_cache_alloc(shared_cache, &object) == FW_OK);
        CHECK(fw_frame_alloc(0, &frame) == FW_OK && fw_to_virt(frame, &page) == FW_OK);
        CHECK(fw_share(shared_frame) == FW_OK);
        if (round % 100 == 0) {
            CHECK(fw_vmalloc(3 * PAGE, &scattered) == FW_OK && is_filled(scattered, 0, 3 * PAGE));
            memset(scattered, mark, 3 * PAGE);
        }
        memset(object, mark, 48), memset(page, mark, 64), memset(block + 1, size, size);
        *block = size;

        block = __atomic_exchange_n(&mailbox[round % 2], block, __ATOMIC_SEQ_CST);
        CHECK(!block || is_filled(block + 1, *block, *block));
        CHECK(is_filled(object, mark, 48) && is_filled(page, mark, 64));
        CHECK(fw_free(block) == FW_OK && fw_cache_free(shared_cache, object) == FW_OK);
        CHECK(fw_frame_free(frame) == FW_OK && fw_frame_free(shared_frame) == FW_OK);
        CHECK(fw_vm_free(scattered) == FW_OK);
    }
}

void first_cpu_main(fw_region *regions, size_t count) {
    void *object;
    fw_enable_write_combining();
    start_second_cpu();
    set_interrupts(true);
    test_before_the_start(regions, count);
    start(regions, count);
    if (ram_start == 0) test_address_0();
    start_space();
    start_processes();
    OK(fw_cache_create("shared", 48, 8, &shared_cache));
    OK(fw_cache_alloc(shared_cache, &object));

    test_everything();
    STORE(second_cpu_work, test_everything);
    wait_for_second_cpu();

    uint64_t before = free_frames() + tables_made;
    OK(fw_frame_alloc(0, &shared_frame));
    STORE(second_cpu_work, work_together);
    work_together();
    wait_for_second_cpu();
    CHECK(fw_free(mailbox[0]) == FW_OK && fw_free(mailbox[1]) == FW_OK);
    OK(fw_frame_free(shared_frame));
    fw_drain();
    fw_vm_flush();
    check_nothing_leaked(before);
    test_falling_back();
    check_nothing_leaked(before);
    test_frame_data();
    test_nodes(other_nodes);
    OK(fw_validate());
    report_stack();
    print("kernel: finished\n");
    machine_exit(true);
}
