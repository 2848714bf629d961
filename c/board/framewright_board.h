/* framewright's heap for firmware. MIT OR Apache-2.0. Use it with the archive that was built with it.
 *
 * Blocks have no headers, and calls take bounded time. A task or an interrupt handler may make any call.
 * A bad free changes nothing. It stops the program at an undefined instruction, unless there is a hook. */
#ifndef FRAMEWRIGHT_BOARD_H
#define FRAMEWRIGHT_BOARD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Whether the archive was built with --debug. */
#define FW_BOARD_DEBUG 0

#ifdef __cplusplus
extern "C" {
#endif

/* ---- What the program may define: in an object file, since a linker does not search archives for these ---- */

/* Adds the heap's RAM. The first call of the heap runs it under the lock, also in a constructor. It must not
 * allocate. Without it, an archive that was built with --libc takes the RAM that the linker script leaves for
 * malloc: __heap_start to __heap_end, `end` to __HeapLimit, or `end` to _estack less _Min_Stack_Size. */
void fw_board_start(void);

/* Defines fw_board_start for a static buffer of that many bytes. */
#define FW_BOARD_HEAP(bytes)                                                                        \
    void fw_board_start(void) {                                                                     \
        static uint64_t fw_board_ram[(bytes) / 8];                                                  \
        fw_board_add_ram(fw_board_ram, sizeof fw_board_ram);                                        \
    }

/* The lock, which must nest: the second is given what the first returned. Without these the heap masks
 * interrupts, which needs privileged or machine mode, and does not exclude another core. */
uint32_t fw_board_lock(void);
void fw_board_unlock(uint32_t state);

/* ---- Banks ---- */

enum { FW_BOARD_DMA = 1, FW_BOARD_FAST = 2, FW_BOARD_EXTERNAL = 4 };

/* Zero is the default of every field after the first two. */
typedef struct fw_board_bank {
    void *start;
    size_t size;
    /* Blocks are aligned and padded to this: 32 for DMA on a Cortex-M7. */
    size_t cache_line;
    /* What the RAM can do. If the first bank says nothing, it has FW_BOARD_DMA. */
    uint8_t capabilities;
    uint8_t id;
    /* Lower ranks are tried first, and equal ones in the order of their adding. */
    int8_t rank;
    /* Only a demand is served from it. */
    bool on_demand_only;
} fw_board_bank;

/* Both give the heap RAM for good. False if it is under 128 bytes, or overlaps a bank. */
bool fw_board_add_ram(void *start, size_t size);
bool fw_board_add_bank(const fw_board_bank *bank);

/* ---- Blocks ---- */

/* `align` is a power of two. Every block is aligned for any type. NULL if memory has run out. */
void *fw_board_alloc(size_t align, size_t size);
/* From a bank that has all those capabilities, or from one with that id. */
void *fw_board_alloc_capable(uint8_t capabilities, size_t align, size_t size);
void *fw_board_alloc_in(uint8_t id, size_t align, size_t size);
/* As realloc. A block that has to move goes where any request may. */
void *fw_board_realloc(void *block, size_t size);
void fw_board_free(void *block);
/* The usable bytes, or 0 unless a live block begins there. */
size_t fw_board_block_size(void *block);

/* ---- Figures ---- */

/* In bytes, but for the last two. used + free + overhead is the size of the RAM. */
typedef struct fw_board_stats {
    size_t used, free, overhead, peak, largest_free;
    uint32_t failures, misuses;
} fw_board_stats;

void fw_board_get_stats(fw_board_stats *stats);
/* Of the banks in order of rank, from 0. False after the last. */
bool fw_board_get_bank_stats(size_t index, fw_board_stats *stats);
/* These leave out banks that are on_demand_only. The third counts the free chunks, in short steps. */
size_t fw_board_free_bytes(void);
size_t fw_board_least_free_bytes(void);
size_t fw_board_holes(size_t *smallest, size_t *largest);
void fw_board_reset_peak(void);
/* Checks every record, with the lock held for a time in the size of a bank. Prints what is wrong. */
bool fw_board_validate(void);

/* ---- Hooks ---- */

typedef enum fw_board_misuse {
    FW_BOARD_DOUBLE_FREE = 1,
    FW_BOARD_FOREIGN,
    FW_BOARD_INTERIOR,
    /* Free memory was written to; with --debug, also a red zone. */
    FW_BOARD_OVERWRITTEN
} fw_board_misuse;

/* They run in the context of the call, with no lock held, and must not allocate. */
typedef struct fw_board_hooks {
    /* Takes text with no terminating zero: why the heap stops, and the reports of --debug. */
    void (*print)(const char *text, size_t length);
    /* Hears an fw_board_misuse. With this the program goes on. */
    void (*misuse)(int kind, void *address);
    void (*out_of_memory)(size_t size);
    /* Hears each time that a request takes fw_board_free_bytes below the watermark. */
    void (*low_memory)(size_t free_bytes);
    /* Any number for the running task, for the reports of --debug. */
    uintptr_t (*task_id)(void);
} fw_board_hooks;

/* Sets those that are not NULL. */
void fw_board_set_hooks(const fw_board_hooks *hooks);
/* 0 turns the notice off. */
void fw_board_set_watermark(size_t bytes);

/* ---- With --record; otherwise they give false and 0 ---- */

enum { FW_BOARD_RECORD_LENGTH = 80 };

/* Takes the oldest recorded call as a line for `cargo lab fit`, with no line end. False if there is none. */
bool fw_board_next_record(char line[FW_BOARD_RECORD_LENGTH]);
/* How many calls found the buffer full. */
uint32_t fw_board_lost_records(void);

/* ---- With --debug; otherwise they do nothing ---- */

/* A task that is in a check, a walk or a report of leaks must return from it: do not delete it, or longjmp out. */

/* Checks all red zones and the quarantine in short steps. Prints the first damage, and then gives false. */
bool fw_board_check(void);
/* The second prints what has been allocated since the first and is still live, the largest group first. */
void fw_board_mark(void);
void fw_board_leaks(bool by_task);
/* Calls `visit` for each live block, the newest first. `calls` has an address in each call that allocated it,
 * the innermost first, and then zeroes. */
void fw_board_walk(void (*visit)(void *block, size_t size, const uintptr_t calls[8], void *context), void *context);
/* For a wrapper: makes its caller the origin of the block that it has just allocated or freed. */
void fw_board_blame(void *block, void *return_address);

#ifdef __cplusplus
}
#endif
#endif
