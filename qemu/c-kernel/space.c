/* The kernel's address space, over page tables that this file keeps. */
#include "test.h"

/* Canonical and unused on every machine. */
#define SPACE_START ((uintptr_t)(IS_32_BIT ? 0xf0000000 : 0xffffffe000000000))
#define SPACE_SIZE ((IS_32_BIT ? 224 : 1024) * MIB)

uint64_t tables_made;
static bool has_no_tables;

/* The last-level entry for `page`; NULL if a table on the way is missing and is not made. */
static uintptr_t *walk(uintptr_t page, bool make_tables) {
    uintptr_t *table = root_table();
    for (uint32_t level = table_levels - 1; level > 0; level--) {
        uint64_t frame;
        uintptr_t *entry = &table[(page >> (12 + INDEX_BITS * level)) % ENTRIES];
        if (!*entry) {
            if (!make_tables || fw_frame_alloc(FW_ZEROED, &frame) != FW_OK) return NULL;
            tables_made++;
            publish_entries();
            *entry = table_entry(frame);
        }
        table = (uintptr_t *)(direct_map + entry_frame(*entry));
    }
    return &table[(page >> 12) % ENTRIES];
}

static bool map(size_t page, uint64_t frame, uint32_t access) {
    uintptr_t *entry = has_no_tables ? NULL : walk(page, true);
    if (!entry) return false;
    CHECK(!*entry && !interrupts_unmasked());
    *entry = page_entry(frame, access);
    publish_entries();
    return true;
}

static void unmap(size_t page) { *walk(page, false) = 0; }

static bool translate(size_t page, uint64_t *frame) {
    uintptr_t *entry = walk(page, false);
    if (!entry || !*entry) return false;
    *frame = entry_frame(*entry);
    return true;
}

#define CONFIG(levels, size) (&(fw_vm_config){SPACE_START, size, levels, map, unmap, translate})

static bool is_mapped(const char *page) { return translate((uintptr_t)page, &(uint64_t){0}); }

/* Before any hook is set. No hook can be unset, so the others keep `interrupt_cpu` for later tests. */
void test_interrupts_need_cpu_ids(void) {
#ifdef __aarch64__
    EXPECT(FW_NOT_STARTED, fw_vm_init(CONFIG(table_levels, SPACE_SIZE)));
    OK(fw_set_hooks(&(fw_hooks){.interrupt_cpu = interrupt_cpu}));
    EXPECT(FW_BAD_ARGUMENT, fw_vm_init(CONFIG(table_levels, SPACE_SIZE)));
#endif
}

void start_space(void) {
    void *block;
    EXPECT(FW_NOT_STARTED, fw_vmalloc(PAGE, &block));
    EXPECT(FW_BAD_ARGUMENT, fw_vm_init(NULL));
    EXPECT(FW_BAD_ARGUMENT, fw_vm_init(CONFIG(IS_32_BIT ? 4 : 2, SPACE_SIZE)));
    EXPECT(FW_BAD_ARGUMENT, fw_vm_init(CONFIG(table_levels, SPACE_SIZE + 1)));
#if defined __x86_64__ || defined __i386__
    EXPECT(FW_BAD_ARGUMENT, fw_vm_init(CONFIG(table_levels, SPACE_SIZE)));
    CHECK(has_printed("needs the `interrupt_cpu` hook"));
#endif
    /* One of the two RISC-V kernels leaves the flush to the firmware. */
#ifndef __riscv_float_abi_soft
    OK(fw_set_hooks(&(fw_hooks){.interrupt_cpu = interrupt_cpu}));
#endif
    EXPECT(FW_BAD_ARGUMENT, fw_vm_init(&(fw_vm_config){SPACE_START, SPACE_SIZE, 4, map, NULL, NULL}));
    if (READY_MADE_TABLES) OK(fw_vm_init(&(fw_vm_config){.start = SPACE_START, .size = SPACE_SIZE}));
    else OK(fw_vm_init(CONFIG(table_levels, SPACE_SIZE)));
}

static void test_blocks_and_stacks(void) {
    void *pointer;
    uint64_t id;
    OK(fw_vmalloc(3 * MIB, &pointer));
    char *block = pointer;
    CHECK(is_filled(block, 0, 3 * MIB) && !is_mapped(block - PAGE) && !is_mapped(block + 3 * MIB));
    memset(block, 0xcc, 3 * MIB);
    EXPECT(FW_NOT_MAPPED, fw_to_phys(block, &id));
    EXPECT(FW_FOREIGN, fw_stack_guard_at((uintptr_t)block - 8, &id));
    REFUSED(FW_INTERIOR, block + PAGE, fw_vm_free(block + PAGE));
    OK(fw_vm_free(block));
    REFUSED(FW_DOUBLE_FREE, block, fw_vm_free(block));
    REFUSED(FW_FOREIGN, &id, fw_vm_free(&id));
    OK(fw_vm_free(NULL));

    OK(fw_stack_alloc(4 * PAGE, 42, &pointer));
    char *bottom = memset(pointer, 0xcc, 4 * PAGE);
    OK(fw_stack_guard_at((uintptr_t)bottom - 16 * PAGE, &id));
    CHECK(id == 42 && !is_mapped(bottom - PAGE));
    OK(fw_vm_free(bottom));
    MEASURED((fw_drain(), fw_vm_flush(), !is_mapped(bottom)));

    EXPECT(FW_BAD_ARGUMENT, fw_vmalloc(0, &pointer));
    has_no_tables = true;
    EXPECT(FW_NO_MEMORY, fw_vmalloc(PAGE, &pointer));
    has_no_tables = false;
}

static void test_mappings(void) {
    void *pointer;
    uint64_t ring[2];
    OK(fw_frame_alloc(FW_ZEROED, &ring[0]));
    ring[1] = ring[0];
    for (uint32_t access = FW_READ_WRITE; access <= FW_READ_ONLY; access++) {
        OK(fw_map_frames(ring, 2, access, &pointer));
        volatile char *bytes = pointer;
        if (access == FW_READ_WRITE) bytes[7] = 1;
        CHECK(bytes[PAGE + 7] == 1);
        CHECK(*walk((uintptr_t)pointer, false) == page_entry(ring[0], access));
        OK(fw_vm_free(pointer));
    }
    EXPECT(FW_BAD_ARGUMENT, fw_map_frames(ring, 2, FW_DEVICE, &pointer));
    EXPECT(FW_BAD_ARGUMENT, fw_map_frames(NULL, 2, FW_READ_ONLY, &pointer));
    EXPECT(FW_BAD_ARGUMENT, fw_map_frames(&(uint64_t){ring[0] + 1}, 1, FW_READ_ONLY, &pointer));
    OK(fw_frame_free(ring[0]));

    OK(fw_map_device(device_page + 0x30, 4, &pointer));
    CHECK(*walk((uintptr_t)pointer, false) == page_entry(device_page, FW_DEVICE));
    CHECK((uintptr_t)pointer % PAGE == 0x30);
    OK(fw_vm_free(pointer));
    EXPECT(FW_BAD_ARGUMENT, fw_map_device(UINT64_MAX, 2, &pointer));
    EXPECT(FW_BAD_ARGUMENT, fw_map_device(ring[0], 4, &pointer));
    if (IS_32_BIT) EXPECT(FW_BAD_ARGUMENT, fw_map_device(4096 * MIB, 4, &pointer));
}

/* Takes every frame, and chains them through their first words. Frame 0 ends no chain. */
uint64_t take_all_frames(void) {
    uint64_t frame, first = UINT64_MAX;
    while (fw_frame_alloc(0, &frame) == FW_OK) *(uint64_t *)(direct_map + frame) = first, first = frame;
    return first;
}

/* Frees the frames of a chain that have one of `bits` set, or all if that is 0. */
void free_chain(uint64_t *link, uint64_t bits) {
    while (*link != UINT64_MAX) {
        uint64_t frame = *link, *next = (uint64_t *)(direct_map + frame);
        if (bits && !(frame & bits)) link = next;
        else *link = *next, CHECK(fw_frame_free(frame) == FW_OK);
    }
}

static uint64_t page_cache = UINT64_MAX;

static uint64_t evict_one_frame(uint64_t wanted) {
    uint64_t frame = page_cache;
    CHECK(wanted > 0 && interrupts_unmasked());
    if (frame == UINT64_MAX) return 0;
    page_cache = *(uint64_t *)(direct_map + frame);
    return fw_frame_free(frame) == FW_OK;
}

/* The block lies where no page table is yet, and its frames come back one by one. */
static void test_a_block_under_pressure(void) {
    void *gap, *block;
    OK(fw_map_device(NO_RAM, (64 + 64 * this_cpu()) * MIB - 2 * PAGE, &gap));
    page_cache = take_all_frames();
    OK(fw_set_hooks(&(fw_hooks){.reclaim = evict_one_frame}));
    uint64_t tables = tables_made;
    heard.out_of_memory = 0;
    OK(fw_vmalloc(4 * PAGE, &block));
    /* With two levels, the space has had all its tables from the start. */
    CHECK((tables_made > tables) == (table_levels > 2) && heard.out_of_memory == 0);
    OK(fw_set_hooks(&(fw_hooks){.reclaim = evict_page_cache}));
    free_chain(&page_cache, 0);
    OK(fw_vm_free(block));
    OK(fw_vm_free(gap));
}

void test_falling_back(void) {
    uint64_t address, held = take_all_frames();
    free_chain(&held, PAGE);
    CHECK(!fw_malloc(MIB));
    fw_vm_fall_back();
    char *block;
    MEASURED((block = fw_calloc(1, MIB)));
    CHECK(is_mapped(block) && is_filled(block, 0, MIB));
    EXPECT(FW_NOT_MAPPED, fw_to_phys(block, &address));
    memset(block, 0xcc, MIB);
    MEASURED((block = fw_realloc(block, 2 * MIB)));
    CHECK(is_filled(block, 0xcc, MIB));
    OK(fw_free(block));
    REFUSED(FW_DOUBLE_FREE, block, fw_free(block));
    free_chain(&held, 0);
    fw_vm_flush();
}

void test_space(void) {
    EXPECT(FW_ALREADY_STARTED, fw_vm_init(CONFIG(table_levels, SPACE_SIZE)));
    test_blocks_and_stacks();
    test_mappings();
    fw_vm_flush();
    test_a_block_under_pressure();
    fw_drain();
    fw_vm_flush();
}
