/* Printing, failing, and measuring the stack. */
#include "test.h"

enum { PAINTED_WORDS = 2048, PAINT = 0x5a5a1234 };

static volatile uint64_t *painted_top;

/* The deepest call of each group. A call belongs to the first group whose prefix its text has. */
static struct group {
    const char *prefix, *call;
    uint64_t bytes;
} groups[] = {
    {.prefix = "fw_init"}, {.prefix = "fw_vm"}, {.prefix = "fw_stack_"},
    {.prefix = "fw_map_"}, {.prefix = "fw_process"}, {.prefix = ""},
};

static size_t length_of(const char *text) {
    size_t length = 0;
    while (text[length]) length++;
    return length;
}

void print(const char *text) { serial_write(text, length_of(text)); }

void print_number(uint64_t number) {
    if (number >= 10) print_number(number / 10);
    serial_write(&"0123456789"[number % 10], 1);
}

void fail(const char *file, int line, const char *text) {
    print("\nthe kernel panicked at ");
    print(file);
    print(":");
    print_number(line);
    print(": ");
    print(text);
    print("\n");
    machine_exit(false);
}

/* Paints the stack below the caller's frame, but for the few words that this function needs. */
void paint_stack(void) {
    volatile uint64_t *top = __builtin_frame_address(0);
    painted_top = top;
    for (size_t word = 8; word < PAINTED_WORDS; word++) *(top - word) = PAINT;
}

void measure_stack(const char *call) {
    uint64_t words = PAINTED_WORDS - 1;
    while (*(painted_top - words) == PAINT) words--;
    /* The frame address is up to 16 bytes below the caller's stack pointer. */
    uint64_t bytes = 8 * words + 16;
    struct group *group = groups;
    while (!contains(call, length_of(call), group->prefix)) group++;
    if (bytes > group->bytes) group->bytes = bytes, group->call = call;
}

void report_stack(void) {
    for (const struct group *group = groups; group < groups + COUNT(groups); group++) {
        if (!group->call) continue;
        print("stack: ");
        print_number(group->bytes);
        print(" bytes in ");
        print(group->call);
        print("\n");
    }
    for (size_t at = 0; at < COUNT(groups); at++) CHECK(groups[at].bytes <= STACK_LIMIT);
}

bool contains(const char *text, size_t length, const char *part) {
    for (size_t at = 0, size = length_of(part); at + size <= length; at++)
        if (memcmp(text + at, part, size) == 0) return true;
    return false;
}

bool is_filled(const void *block, int byte, size_t length) {
    for (const unsigned char *at = block; length > 0; length--)
        if (*at++ != (unsigned char)byte) return false;
    return true;
}
