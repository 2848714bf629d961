/* A kernel to start from: it boots, starts framewright, and uses frames, a cache and the heap. */
#include "kernel.h"

struct task {
    uint32_t id;
};

static void print(const char *text) {
    for (; *text; text++) serial_write(text, 1);
}

static void print_number(const char *before, uint64_t number, unsigned base) {
    char digits[20];
    size_t first = sizeof digits;
    do digits[--first] = "0123456789abcdef"[number % base];
    while (number /= base);
    print(before);
    serial_write(digits + first, sizeof digits - first);
}

static void check(fw_status status) {
    if (status == FW_OK) return;
    print("\nframewright: ");
    print(fw_status_text(status));
    print("\n");
    machine_exit(false);
}

static void run(void) {
    uint64_t frame, huge;
    check(fw_frame_alloc(0, &frame));
    check(fw_huge_alloc(2 << 20, FW_ZEROED, &huge));
    print_number("a frame at 0x", frame, 16);
    print_number(", and a 2 MiB page at 0x", huge, 16);

    fw_cache *tasks;
    void *slot;
    check(fw_cache_create("task", sizeof(struct task), 0, &tasks));
    check(fw_cache_alloc(tasks, &slot));
    struct task *task = slot;
    task->id = 1;

    enum { COUNT = 100000 };
    uint64_t sum = 0, *squares = fw_calloc(COUNT, sizeof *squares);
    check(squares ? FW_OK : FW_NO_MEMORY);
    for (uint64_t n = 1; n <= COUNT; n++) squares[n - 1] = n * n;
    for (size_t at = 0; at < COUNT; at++) sum += squares[at];
    print_number("\ntask ", task->id, 10);
    print_number(" adds 100,000 squares: ", sum, 10);
    print("\n\n");
    fw_report();

    check(fw_free(squares));
    check(fw_cache_free(tasks, task));
    check(fw_huge_free(huge, 2 << 20));
    check(fw_frame_free(frame));
}

void kernel_main(uint32_t start_info) {
    static fw_region regions[128];
    size_t count = memory_map(start_info, regions, sizeof regions / sizeof *regions);
    check(fw_set_hooks(&(fw_hooks){.print = serial_write}));
    check(fw_init(regions, count,
                  &(fw_config){.direct_map = DIRECT_MAP, .mapped_below = MAPPED_BYTES}));

    run();
    machine_exit(true);
}
