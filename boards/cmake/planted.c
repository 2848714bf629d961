/* For an archive that was built with --libc --debug --record 16: plants bugs, and prints its calls. */
#include <framewright_board.h>
#include <stdlib.h>

#include "board.h"

#define AT(call) ((void)(call), __LINE__)

static int reports;

static void on_misuse(int kind, void *address) { (void)kind, (void)address, reports++; }
static uintptr_t this_task(void) { return 7; }
static void count(void *block, size_t size, const uintptr_t calls[8], void *sum) { *(size_t *)sum += block && calls[0] ? size : 0; }

static void expect(const char *kind, long size, long offset, int allocated, int freed) {
    print("planted "), print(kind), print_number("|", size), print_number("|", offset);
    print_number("|planted.c|", allocated), print_number("|", freed), print("|0\n");
    CHECK(reports-- == 1);
}

static void print_records(void) {
    char line[FW_BOARD_RECORD_LENGTH];
    while (fw_board_next_record(line)) print(line), print("\n");
}

/* As pvPortMalloc does. */
__attribute__((noinline)) static void *wrapper(size_t size) {
    void *block = malloc(size);
    fw_board_blame(block, __builtin_return_address(0));
    return block;
}

int main(void) {
    volatile char *volatile block;
    fw_board_set_hooks(&(fw_board_hooks){.print = write_text, .misuse = on_misuse, .task_id = this_task});
    int allocated = AT(block = malloc(13));
    block[13] = 0;
    int freed = AT(free((void *)block));
    expect("overflow", 13, 13, allocated, 0);
    for (int turn = 0; turn < 500; turn++) free(calloc(4, 5)), print_records();
    block[0] = 0;
    CHECK(!fw_board_check());
    expect("write after free", 13, 0, allocated, freed);

    fw_board_mark();
    allocated = AT(block = wrapper(2000));
    fw_board_free(fw_board_alloc_capable(FW_BOARD_DMA, 8, 1000));
    fw_board_leaks(false);
    print_number("leaked planted.c|2000 bytes in 1 block|", allocated), print("\n");
    size_t sum = 0;
    fw_board_walk(count, &sum);
    print_records();
    CHECK(sum == 2000 && fw_board_lost_records() == 0 && fw_board_validate());
    return 0;
}
