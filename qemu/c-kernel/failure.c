/* Fails each allocating call of a piece of work in turn. */
#include "test.h"

enum { CALLS = 17 };

/* Returns how many of its calls were served. It gives back what they took. */
static size_t work(void) {
    const fw_area area = {.size = PAGE, .rights = FW_PROT_READ};
    uint64_t frame = 0, run = 0, huge = 0;
    void *blocks[3] = {0}, *mapped[3] = {0}, *grown, *object = NULL;
    fw_cache *cache = NULL;
    fw_process *parent = NULL, *child = NULL;
    fw_object *shared = NULL;
    uintptr_t address;
    size_t done = 0;
#define SERVED(call) ((call) ? ++done : 0)
#define DONE(call) SERVED((status = (call)) == FW_OK)
    fw_status status = FW_NO_MEMORY;
    bool is_whole = SERVED(blocks[0] = fw_malloc(10)) && SERVED(blocks[1] = fw_calloc(10, 10)) &&
                    SERVED(blocks[2] = fw_aligned_alloc(64, 10)) &&
                    SERVED(grown = fw_realloc(blocks[0], 5000)) && (blocks[0] = grown) &&
                    DONE(fw_frame_alloc(0, &frame)) && DONE(fw_run_alloc(&(fw_request){.frames = 3}, &run)) &&
                    DONE(fw_huge_alloc(2 * MIB, 0, &huge)) && DONE(fw_cache_create("failing", 8, 0, &cache)) &&
                    DONE(fw_cache_alloc(cache, &object)) && DONE(fw_vmalloc(PAGE, &mapped[0])) &&
                    DONE(fw_stack_alloc(PAGE, 0, &mapped[1])) && DONE(fw_map_device(device_page, 4, &mapped[2])) &&
                    DONE(fw_object_anonymous(PAGE, &shared)) && DONE(fw_process_create(&parent)) &&
                    DONE(fw_process_map(parent, &area, &address)) &&
                    DONE(fw_process_fault(parent, address, FW_PROT_READ)) && DONE(fw_process_fork(parent, &child));
    CHECK(status == (is_whole ? FW_OK : FW_NO_MEMORY));

    CHECK(fw_process_destroy(child) == FW_OK && fw_process_destroy(parent) == FW_OK);
    CHECK(fw_object_release(shared) == FW_OK);
    for (size_t at = 0; at < 3; at++) CHECK(fw_free(blocks[at]) == FW_OK && fw_vm_free(mapped[at]) == FW_OK);
    if (cache) CHECK(fw_cache_free(cache, object) == FW_OK && fw_cache_destroy(cache) == FW_OK);
    if (done > 4) CHECK(fw_frame_free(frame) == FW_OK);
    if (done > 5) CHECK(fw_run_free(run, 3) == FW_OK);
    if (done > 6) CHECK(fw_huge_free(huge, 2 * MIB) == FW_OK);
    return done;
}

void test_failing_each_call(void) {
    heard.out_of_memory = 0;
    for (size_t nth = 1; nth <= CALLS; nth++) CHECK(fw_fail_nth(nth) == 0 && work() == nth - 1);
    CHECK(fw_fail_nth(CALLS + 5) == 0 && work() == CALLS && fw_fail_nth(0) == 5);
    CHECK(heard.out_of_memory == 0);
    fw_drain();
    fw_vm_flush();
}
