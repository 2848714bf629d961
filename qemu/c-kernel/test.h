/* A kernel in C that calls every function of framewright.h, in the higher half, on two CPUs. */
#ifndef TEST_H
#define TEST_H

#define STACK_BYTES 65536

#ifndef __ASSEMBLER__

#include <framewright.h>

#define MIB ((uint64_t)1 << 20)
#define PAGE FW_FRAME_SIZE
#define IS_32_BIT (sizeof(uintptr_t) == 4)
/* An entry of a page table is as wide as an address. */
#define ENTRIES (PAGE / sizeof(uintptr_t))
#define INDEX_BITS (IS_32_BIT ? 10 : 9)
#define HUGE_PAGE ((uint64_t)ENTRIES * PAGE)
/* Physical addresses at which nothing answers. */
#define NO_RAM (IS_32_BIT ? 0xa0000000 : (uint64_t)1 << 39)
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* What each architecture provides. The FPU stays off, so any use of it is a fault. */
extern const uintptr_t direct_map;
extern const uint64_t ram_start, device_page;
extern const uint32_t table_levels;
uintptr_t *root_table(void);
uintptr_t table_entry(uint64_t frame);
uintptr_t page_entry(uint64_t frame, uint32_t access);
uint64_t entry_frame(uintptr_t entry);
/* Makes earlier stores to the page tables visible to every MMU. */
void publish_entries(void);
void set_interrupts(bool unmasked);
bool interrupts_unmasked(void);
void start_second_cpu(void);
/* `access` is the right that a page fault needed, or 0 for a system call. */
struct trap {
    uint64_t address, access;
};
/* Runs a copy of `user_code`, which adds one to the word at `argument`, until it traps. */
struct trap run_user(uintptr_t pc, uintptr_t argument);
extern const char user_code[], return_42[];
void serial_write(const char *text, size_t length);
__attribute__((noreturn)) void machine_exit(bool success);

/* main.c */
extern char second_stack[STACK_BYTES];
__attribute__((noreturn)) void first_cpu_main(fw_region *regions, size_t count);
__attribute__((noreturn)) void second_cpu_main(void);
extern uint16_t home_node;
uint32_t this_cpu(void);
bool interrupt_cpu(uint32_t cpu);
uint64_t free_frames(void);
bool has_printed(const char *text);

/* What the hooks have heard. */
extern struct heard {
    fw_status bad_free;
    uint64_t bad_address, low_memory, out_of_memory;
} heard;

/* The other files. Each test gives back all that it takes, but page tables and per-frame data. */
extern uint64_t tables_made;
uint64_t take_all_frames(void);
void free_chain(uint64_t *link, uint64_t bits);
uint64_t evict_page_cache(uint64_t wanted);
void test_frames(void);
void test_pressure(void);
void test_reserves_and_compaction(void);
void test_frame_data(void);
void test_nodes(fw_region spare);
void test_failing_each_call(void);
void test_heap(void);
void test_caches(void);
void test_interrupts_need_cpu_ids(void);
void start_space(void);
void test_space(void);
void test_falling_back(void);
void start_processes(void);
void test_processes(void);

/* check.c */
void print(const char *text);
void print_number(uint64_t number);
__attribute__((noreturn)) void fail(const char *file, int line, const char *text);
void paint_stack(void);
void measure_stack(const char *call);
void report_stack(void);
bool contains(const char *text, size_t length, const char *part);

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
/* As CHECK, and notes how much stack the call in it took. For one CPU at a time. */
#define MEASURED(condition) (paint_stack(), CHECK(condition), measure_stack(#condition))
#define EXPECT(status, call) MEASURED(call == status)
#define OK(call) MEASURED(call == FW_OK)
/* The free is refused, and the hook hears why and where. */
#define REFUSED(status, address, call)                                                             \
    (heard.bad_free = FW_OK, EXPECT(status, call),                                                 \
     CHECK(heard.bad_free == status && heard.bad_address == (uintptr_t)(address)))

void *memset(void *to, int byte, size_t length);
int memcmp(const void *left, const void *right, size_t length);
bool is_filled(const void *block, int byte, size_t length);

#endif
#endif
