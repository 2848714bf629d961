/* Takes the place of the starter's main.c, and plants bugs for `make DEBUG=1` to name. After each
 * report it prints what the runner is to find in it. */
#include "kernel.h"

#define CHECK(condition) ((condition) ? (void)0 : (number("failed on line ", __LINE__), machine_exit(false)))
#define AT(call) ((void)(call), __LINE__)

static int reports;

static void print(const char *text) {
    for (; *text; text++) serial_write(text, 1);
}

static void number(const char *before, long value) {
    print(before);
    if (value < 0) print("-"), value = -value;
    if (value >= 10) number("", value / 10);
    serial_write(&"0123456789"[value % 10], 1);
}

static void expect(const char *kind, long size, long offset, int allocated, int freed, int found) {
    print("planted "), print(kind), number("|", size), number("|", offset);
    number("|main.c|", allocated), number("|", freed), number("|", found), print("\n");
    CHECK(reports-- == 1);
}

static void on_bad_free(fw_status why, uint64_t address) { (void)why, (void)address, reports++; }
static size_t this_task(void) { return 7; }

static void other_calls(size_t size) {
    for (size_t turn = 0; turn < 500; turn++) fw_free(fw_malloc(turn % 2 ? 1 + turn : size));
}

static void plant_writes(long size) {
    volatile char *block;
    for (long offset = -1; offset <= size; offset += size + 1) {
        int allocated = AT(block = fw_malloc(size));
        block[offset] = 0;
        int found = AT(fw_free((void *)block));
        expect(offset < 0 ? "underflow" : "overflow", size, offset, allocated, 0, found);
    }
    int allocated = AT(block = fw_calloc(size, 1));
    int freed = AT(fw_free((void *)block));
    other_calls(size % 2048 + 1);
    int found = AT(CHECK(fw_free((void *)block) == FW_DOUBLE_FREE));
    expect("double free", size, 0, allocated, freed, found);
    block[size - 1] = 0;
    found = AT(CHECK(fw_debug_check() == FW_CORRUPT));
    expect("write after free", size, size - 1, allocated, freed, found);
}

static void count_inodes(const fw_block *block, void *count) {
    *(int *)count += block->owner_length == 5 && memcmp(block->owner, "inode", 5) == 0 &&
                     block->size == 45 && block->task == 7 && block->calls[0] != 0;
}

static void plant_leaks(void) {
    fw_cache *inodes;
    void *block;
    uint64_t frame;
    int heap = 0, cache = 0, count = 0;
    CHECK(fw_cache_create("inode", 45, 0, &inodes) == FW_OK && fw_debug_mark() == FW_OK);
    for (volatile int turn = 0; turn < 100; turn++) {
        heap = AT(block = fw_malloc(96));
        cache = AT(CHECK(fw_cache_alloc(inodes, &block) == FW_OK));
    }
    int frames = AT(CHECK(fw_frame_alloc(0, &frame) == FW_OK));
    CHECK(fw_debug_leaks(false) == FW_OK);
    number("leaked main.c|9600 bytes in 100 blocks (heap)|", heap);
    number("|4500 bytes in 100 blocks (inode)|", cache);
    number("|4096 bytes in 1 block (frames)|", frames), print("\n");
    CHECK(fw_debug_walk(count_inodes, &count) == FW_OK && count == 100);
}

/* Skips the two bytes of the instruction in READ. */
__attribute__((interrupt)) static void on_page_fault(uintptr_t *frame, unsigned long code) {
    uintptr_t address;
    __asm__ volatile("mov %%cr2, %0" : "=r"(address));
    (void)code, reports += fw_debug_fault(address, *frame) == FW_OK;
    *(volatile uintptr_t *)frame += 2;
}

#define READ(pointer) ({ __asm__ volatile("movb (%0), %%al" : : "c"(pointer) : "eax", "memory"); })

static void plant_reads(long size) {
    char *block;
    int allocated = AT(block = fw_malloc(size));
    int found = AT(READ(block + size));
    expect("overflow", size, size, allocated, 0, found);
    int freed = AT(fw_free(block));
    other_calls(100);
    found = AT(READ(block));
    expect("use after free", size, 0, allocated, freed, found);
}

static void guard_every_block(void) {
    static uint64_t gates[15][2];
    const uint64_t entry = (uintptr_t)on_page_fault;
    gates[14][0] = (entry & 0xffff) | 8 << 16 | 0x8eull << 40 | (entry >> 16) << 48;
    gates[14][1] = entry >> 32;
    struct __attribute__((packed)) {
        uint16_t limit;
        void *base;
    } table = {sizeof gates - 1, gates};
    /* The loader's stack segment is not in the starter's table, so a handler could not return to it. */
    __asm__ volatile("lidt %0; mov %w1, %%ss" : : "m"(table), "r"(0) : "memory");
    CHECK(fw_vm_init(&(fw_vm_config){.start = 0xffffc00000000000, .size = 1 << 30}) == FW_OK);
    CHECK(fw_debug_guard(1) == FW_OK && fw_debug_fault(DIRECT_MAP, 0) == FW_FOREIGN);
}

void kernel_main(uint32_t start_info) {
    static fw_region regions[128];
    static const long sizes[] = {1, 16, 100, 1025, 4096, 5 * 4096 + 1};
    size_t count = memory_map(start_info, regions, sizeof regions / sizeof *regions);
    CHECK(fw_set_hooks(&(fw_hooks){.print = serial_write, .bad_free = on_bad_free, .task_id = this_task}) == FW_OK);
    CHECK(fw_init(regions, count, &(fw_config){.direct_map = DIRECT_MAP, .mapped_below = MAPPED_BYTES}) == FW_OK);

    for (size_t at = 0; at < sizeof sizes / sizeof *sizes; at++) plant_writes(sizes[at]);
    plant_leaks();
    guard_every_block();
    for (long size = 16; size < 6 * 4096; size *= 4) plant_reads(size);
    CHECK(reports == 0 && fw_validate() == FW_OK);
    machine_exit(true);
}
