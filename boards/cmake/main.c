/* Uses the heap from a constructor on. On Arm it is also the C library's, in the RAM that the linker script leaves. */
#include <framewright_board.h>

#include "board.h"

#ifdef __riscv
FW_BOARD_HEAP(8192)
#define malloc(size) fw_board_alloc(1, size)
#define free(block) fw_board_free(block)

/* A lock of the program's own. There are no interrupts. */
static uint32_t depth, turns;
uint32_t fw_board_lock(void) { return turns++, depth++; }
void fw_board_unlock(uint32_t state) { CHECK(--depth == state); }
#else
#include <errno.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#endif

static void *early;
static struct {
    int misuse, notices;
    void *address;
    size_t refused, free_bytes;
} heard;

__attribute__((constructor)) static void before_main(void) { early = malloc(100); }

static void on_misuse(int kind, void *address) { heard.misuse = kind, heard.address = address; }
static void on_out_of_memory(size_t size) { heard.refused = size; }
static void on_low_memory(size_t free_bytes) { heard.notices++, heard.free_bytes = free_bytes; }

static fw_board_stats stats(void) {
    fw_board_stats stats;
    fw_board_get_stats(&stats);
    return stats;
}

static void check_the_c_library(void) {
#ifndef __riscv
    char *copy = strdup("framewright");
    CHECK(fw_board_block_size(copy) == 16 && mallinfo().uordblks == 120);
    copy = realloc(copy, 1000);
    CHECK(strcmp(copy, "framewright") == 0 && malloc_usable_size(copy) == 1000);
    free(copy);
    CHECK(errno == 0 && malloc(1 << 20) == NULL && errno == ENOMEM);
#else
    CHECK(turns > 0 && depth == 0);
#endif
}

static void check_banks(void) {
    static char fast[1024], closed[1024];
    CHECK(fw_board_add_bank(&(fw_board_bank){fast, sizeof fast, .capabilities = FW_BOARD_FAST, .rank = -1}));
    CHECK(fw_board_add_bank(&(fw_board_bank){closed, sizeof closed, .cache_line = 32, .id = 7, .on_demand_only = true}));
    CHECK(!fw_board_add_ram(fast + 512, 256) && !fw_board_add_bank(NULL));

    char *plain = malloc(10), *dma = fw_board_alloc_capable(FW_BOARD_DMA, 1, 10), *frame = fw_board_alloc_in(7, 1, 10);
    CHECK((size_t)(plain - fast) < sizeof fast && dma != NULL && (size_t)(dma - fast) >= sizeof fast);
    CHECK((size_t)(frame - closed) < sizeof closed && (uintptr_t)frame % 32 == 0 && fw_board_block_size(frame) == 32);
    CHECK(fw_board_alloc_capable(FW_BOARD_EXTERNAL, 1, 10) == NULL && fw_board_alloc_in(8, 1, 10) == NULL);
    fw_board_stats bank;
    CHECK(fw_board_get_bank_stats(3, &bank) && bank.used == 32 && !fw_board_get_bank_stats(4, &bank));
    free(plain), free(dma), free(frame);
}

static void check_hooks(void) {
    fw_board_set_hooks(&(fw_board_hooks){.out_of_memory = on_out_of_memory, .low_memory = on_low_memory});
    CHECK(malloc(1 << 20) == NULL && heard.refused == 1 << 20);
    fw_board_set_watermark(fw_board_free_bytes() - 500);
    for (int round = 1; round <= 2; round++) {
        void *first = malloc(400), *second = malloc(400), *third = malloc(400);
        CHECK(heard.notices == round && heard.free_bytes == fw_board_free_bytes() + 400);
        free(first), free(second), free(third);
    }
    /* New RAM ends a shortage, as a free does. */
    static char more[600];
    void *first = malloc(600);
    CHECK(heard.notices == 3 && fw_board_add_ram(more, sizeof more) && heard.notices == 3);
    void *second = malloc(600);
    CHECK(heard.notices == 4);
    free(first), free(second);
    fw_board_set_watermark(0);
}

int main(void) {
    CHECK(fw_board_block_size(early) == 104 && stats().used == 104 && stats().free > 7000);
    fw_board_set_hooks(&(fw_board_hooks){.print = write_text});
    check_the_c_library();
    check_hooks();
    check_banks();
    CHECK(fw_board_validate() && stats().used == 104);

    char *volatile block = fw_board_realloc(early, 200);
    fw_board_free(block);
#ifdef STOPS
    fw_board_free(block);
#endif
    fw_board_set_hooks(&(fw_board_hooks){.misuse = on_misuse});
    fw_board_free(block);
    CHECK(heard.misuse == FW_BOARD_DOUBLE_FREE && heard.address == block && stats().misuses == 1 && stats().used == 0);
    return 0;
}
