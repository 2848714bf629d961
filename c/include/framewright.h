/* framewright: frames, huge pages, slab caches and a heap for a kernel. MIT OR Apache-2.0.
 * Generated from c/src by .ci/c-header. Use it with the libframewright.a that was built with it.
 *
 * - A call that can fail returns an fw_status, and writes its result through its last argument only
 *   if that is FW_OK. So physical address 0 is an address like any other. The malloc family returns
 *   NULL instead, which is never a block.
 * - A null or misaligned pointer, an unknown flag and an impossible size get FW_BAD_ARGUMENT. Any
 *   other pointer must point to what its type says.
 * - Zero a structure before you fill it in: zero is the default of every field that has one.
 * - Any CPU may call at any time, in ring 0, at EL1 or EL2 with the MMU on, or in supervisor mode.
 *   Locks mask interrupts and restore the earlier state.
 * - "Handler: yes" means that an interrupt or fault handler may make the call. An NMI handler may
 *   make none, nor may the handler of a fault inside the library.
 */

#ifndef FRAMEWRIGHT_H
#define FRAMEWRIGHT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __GNUC__
#define FW_MUST_USE __attribute__((warn_unused_result))
#else
#define FW_MUST_USE
#endif

/**
 * Bytes in a frame.
 */
#define FW_FRAME_SIZE 4096

/**
 * The most regions that fw_init takes.
 */
#define FW_MAX_REGIONS 1024

/**
 * A kind of region: free RAM. Kinds 1 to 5 have the numbers of E820 and Multiboot.
 */
#define FW_USABLE 1

/**
 * Never handed out or written, whatever other regions say. Use it for the kernel and its modules.
 */
#define FW_RESERVED 2

/**
 * ACPI tables: usable after fw_reclaim.
 */
#define FW_ACPI_RECLAIMABLE 3

/**
 * Kept by ACPI across sleep; never used.
 */
#define FW_ACPI_NVS 4

/**
 * Faulty RAM; never used.
 */
#define FW_BAD_RAM 5

/**
 * The loader's or boot services' memory: usable after fw_reclaim.
 */
#define FW_BOOTLOADER_RECLAIMABLE 4096

/**
 * A flag for frames: they are filled with zeroes, and lie in the direct map.
 */
#define FW_ZEROED 1

/**
 * They lie in the direct map even with FW_MOVABLE. That matters only while `mapped_below` leaves some RAM out.
 */
#define FW_MAPPED 2

/**
 * No reclaim hook is called.
 */
#define FW_NO_WAIT 4

/**
 * If all else fails, they come from the reserve of fw_set_emergency_reserve.
 */
#define FW_CRITICAL 8

/**
 * They are a process's pages. Keeping those apart from the kernel's saves huge pages.
 */
#define FW_MOVABLE 16

/**
 * They are a cache's, which can give them back. Not with FW_MOVABLE.
 */
#define FW_RECLAIMABLE 32

/**
 * For fw_run_alloc: they lie on the request's `node`, or the request fails.
 */
#define FW_ON_NODE 64

/**
 * For fw_run_alloc: each frame is an allocation of its own, to be shared or freed by itself.
 */
#define FW_FRAME_BY_FRAME 128

/**
 * They may lie above `mapped_below`, as with FW_MOVABLE: the kernel maps them itself.
 */
#define FW_ANYWHERE 256

/**
 * The most bytes in a cache's name.
 */
#define FW_MAX_NAME 31

/**
 * An access for a page: ordinary memory.
 */
#define FW_READ_WRITE 0

/**
 * Ordinary memory, where a write faults.
 */
#define FW_READ_ONLY 1

/**
 * Registers: writable and uncached.
 */
#define FW_DEVICE 2

/**
 * A memory type for fw_object_physical: that of fw_map_framebuffer.
 */
#define FW_WRITE_COMBINING 3

/**
 * That of fw_uncached_alloc.
 */
#define FW_UNCACHED 4

/**
 * A right of an area, or what an access needs. These are the bits of `mmap`. Any right implies this one.
 */
#define FW_PROT_READ 1

#define FW_PROT_WRITE 2

#define FW_PROT_EXEC 4

/**
 * A flag for an area: it lies at `address`, and the call fails with FW_BUSY if that range is not free.
 */
#define FW_MAP_AT 1

/**
 * It lies at `address`, in the place of whatever is there.
 */
#define FW_MAP_OVER 2

/**
 * Writes reach `object`, and so all that map it. Without this, the first write to a page copies it.
 */
#define FW_MAP_SHARED 4

/**
 * How a call ended. A call that fails changes no live allocation.
 */
typedef enum fw_status {
    FW_OK = 0,
    /**
     * A null or misaligned pointer, an unknown flag or kind, or an impossible size or alignment.
     */
    FW_BAD_ARGUMENT = 1,
    /**
     * No free memory satisfies the request.
     */
    FW_NO_MEMORY = 2,
    FW_NOT_STARTED = 3,
    FW_ALREADY_STARTED = 4,
    /**
     * The memory is already free.
     */
    FW_DOUBLE_FREE = 5,
    /**
     * The memory is not from this allocator, or not from this part of it.
     */
    FW_FOREIGN = 6,
    /**
     * The address is inside an allocation, not at its start.
     */
    FW_INTERIOR = 7,
    /**
     * The allocation has another size.
     */
    FW_WRONG_SIZE = 8,
    /**
     * The memory or the cache is in use.
     */
    FW_BUSY = 9,
    /**
     * The address is not in the direct map.
     */
    FW_NOT_MAPPED = 10,
    /**
     * A limit that the call states has been reached.
     */
    FW_TOO_MANY = 11,
    /**
     * Something has written over the allocator's records, or to freed memory.
     */
    FW_CORRUPT = 12,
    /**
     * The process has no area at the address.
     */
    FW_UNMAPPED = 13,
    /**
     * The area or the object does not allow that.
     */
    FW_FORBIDDEN = 14,
    /**
     * The pager could not supply the page.
     */
    FW_UNAVAILABLE = 15,
    /**
     * The running page tables are of an unknown format or cannot do that, or this is not the debug library.
     */
    FW_NOT_SUPPORTED = 16,
} fw_status;

/**
 * A cache of objects of one size.
 */
typedef struct fw_cache fw_cache;

/**
 * Memory that processes can map. It stays until it has been released and its last area has gone.
 */
typedef struct fw_object fw_object;

/**
 * The address space of one process. Its threads may call at once, and take turns. Each call refuses a
 * pointer that is no live process as a bad free. If another CPU has the process loaded, a change waits for
 * that CPU, as fw_vm_serve says. A call that fails changes nothing that the process can see.
 */
typedef struct fw_process fw_process;

/**
 * One entry of a memory map.
 */
typedef struct fw_region {
    uint64_t start;
    /**
     * In bytes. Neither end need be aligned.
     */
    uint64_t size;
    /**
     * FW_USABLE or another kind, or what an fw_kind_from function returned.
     */
    uint32_t kind;
    /**
     * The NUMA node.
     */
    uint16_t node;
} fw_region;

/**
 * What fw_init needs beside the map.
 */
typedef struct fw_config {
    /**
     * Physical address `a` is at virtual address `direct_map + a`. A multiple of FW_FRAME_SIZE.
     */
    size_t direct_map;
    /**
     * Only RAM below this is in the direct map so far; 0 if all is. Higher frames go to FW_MOVABLE and
     * FW_ANYWHERE, to fw_vmalloc and stacks, and on i686 to processes.
     */
    uint64_t mapped_below;
    /**
     * How many CPUs there are; 0 counts as 1. Each gets a cache, and is asked to flush its TLB.
     */
    uint32_t cpus;
} fw_config;

/**
 * The kernel's functions. Any may be NULL. Except for `yield_now`, `print` and `reclaim`, each can be
 * called in any context, a handler included, and must neither block nor allocate.
 */
typedef struct fw_hooks {
    /**
     * The running CPU, counted from 0, which chooses its cache. Without this all CPUs share one, which
     * is correct but slower. With `interrupt_cpu` it must be exact, and below `cpus` of fw_config.
     */
    uint32_t (*cpu_id)(void);
    /**
     * The running CPU's NUMA node, where requests look first.
     */
    uint16_t (*cpu_node)(void);
    /**
     * Whether this is a task that may wait, not a handler. `reclaim` needs it.
     */
    bool (*may_block)(void);
    /**
     * Any number that tells the running task from all others. With it, a request that may block waits
     * for another task that is in `reclaim`; without it, the request may fail meanwhile.
     */
    size_t (*task_id)(void);
    /**
     * Lets other tasks run during that wait. Without this the request spins.
     */
    void (*yield_now)(void);
    /**
     * Takes `length` bytes of text, with no terminating zero: a part of a line, or several lines.
     * It is called by fw_report, to explain a failure of fw_init, fw_vm_init or fw_validate, and to say
     * why the library stops.
     */
    void (*print)(const char *text, size_t length);
    /**
     * Hears of each free that was refused. The address is physical for frames, else virtual. Without
     * this, a call that returns no status, such as fw_realloc, prints the fault and the address, and stops
     * at an undefined instruction.
     */
    void (*bad_free)(enum fw_status why, uint64_t address);
    /**
     * Hears that free memory has fallen below the mark of fw_set_watermark.
     */
    void (*low_memory)(uint64_t free_frames);
    /**
     * Hears of each request that fails for want of frames.
     */
    void (*out_of_memory)(uint64_t wanted_frames, uint64_t free_frames);
    /**
     * Gives memory back, such as a page cache's, before a request fails. It returns about how many
     * frames it freed, and is called again while that is not 0. It runs only with interrupts
     * unmasked and where `may_block` is true, but then inside any allocation: so it must not wait
     * for a lock that is ever held across one. It may allocate and free.
     */
    uint64_t (*reclaim)(uint64_t wanted_frames);
    /**
     * Sends a CPU the interrupt whose handler calls fw_vm_serve, and does not wait. It returns false
     * instead if the kernel has not begun to start that CPU, or has powered it down. fw_vm_init needs it
     * for several x86 CPUs, and on RISC-V without the SBI's remote fence.
     */
    bool (*interrupt_cpu)(uint32_t cpu);
    /**
     * As `reclaim`, for memory that can be given back without blocking, such as clean pages. It runs inside
     * any allocation, in a handler too, and on several CPUs at once. It may free, but not allocate.
     */
    uint64_t (*reclaim_nonblocking)(uint64_t wanted_frames);
    /**
     * The distance from one NUMA node to another, as in ACPI's SLIT. A request that its CPU's node cannot
     * serve tries the nearest first; without this, the lowest number.
     */
    uint8_t (*node_distance)(uint16_t from, uint16_t to);
} fw_hooks;

/**
 * A request for contiguous frames.
 */
typedef struct fw_request {
    /**
     * Exactly this many; it is not rounded up to a power of two.
     */
    uint64_t frames;
    /**
     * The address is a multiple of this power of two, in bytes; 0 for any frame.
     */
    uint64_t align;
    /**
     * The run ends at or below this address, such as a device's DMA limit; 0 for no limit.
     */
    uint64_t below;
    /**
     * The run crosses no multiple of this power of two; 0 for no such rule.
     */
    uint64_t boundary;
    uint32_t flags;
    /**
     * Read only with FW_ON_NODE.
     */
    uint16_t node;
} fw_request;

/**
 * A cache's figures. They are exact while no other CPU is using it.
 */
typedef struct fw_cache_stats {
    /**
     * The size of a slot, padding included.
     */
    uint64_t slot_bytes;
    /**
     * Live objects.
     */
    uint64_t objects;
    /**
     * The frames that the cache holds.
     */
    uint64_t frames;
    /**
     * Allocations that failed.
     */
    uint64_t failures;
} fw_cache_stats;

/**
 * A range of virtual addresses. Give only `start` and `size`, and the library maps it in the running page
 * tables, which lie in the direct map; nothing else then changes the tables under its top-level entries.
 * It flushes the TLBs itself, on every CPU and for every ASID.
 *
 * A kernel that keeps its tables in its own way gives `levels` and all three functions, for 4 KiB pages.
 * They run under one lock with interrupts masked. They may allocate and free frames, but must not call
 * the address space.
 */
typedef struct fw_vm_config {
    /**
     * The first address. Nothing is mapped in the range, and only the library will map there.
     */
    size_t start;
    size_t size;
    /**
     * The levels of page tables: 3 to 5. On i686 3 with PAE, and else 2.
     */
    uint32_t levels;
    /**
     * Maps a vacant page for the kernel alone, and not for execution. False if there is no frame for
     * a page table. Every CPU's MMU must see a new table zeroed before the entry that links it, and the
     * entries when this returns. On AArch64 that takes `dsb ishst` before a table is linked, and
     * `dsb ishst; isb` at the end.
     */
    bool (*map)(size_t page, uint64_t frame, uint32_t access);
    /**
     * Clears the entry of a mapped page. It does not flush, and frees neither the frame nor a table.
     */
    void (*unmap)(size_t page);
    /**
     * Gives the frame behind a page. False if there is none.
     */
    bool (*translate)(size_t page, uint64_t *frame);
} fw_vm_config;

/**
 * The kernel's functions for one object, such as a file. They are given this very structure, so put it in
 * the file's own. They run with no lock held, so they may sleep and allocate.
 */
typedef struct fw_pager {
    /**
     * Gives the frame (in the direct map, but on i686) that holds the page at `offset`, with one more reference from
     * fw_share. A process may see all its bytes. If `writes`, one is about to write to it, and may go on doing
     * so while fw_holders counts it. An error other than FW_NO_MEMORY becomes FW_UNAVAILABLE.
     */
    int (*page)(struct fw_pager *pager, uint64_t offset, bool writes, uint64_t *frame);
    /**
     * The object has ended, and the structure may go. May be NULL.
     */
    void (*release)(struct fw_pager *pager);
} fw_pager;

/**
 * A new area. Its size is rounded up to pages; `address` and `offset` are multiples of FW_FRAME_SIZE.
 */
typedef struct fw_area {
    /**
     * Read only with FW_MAP_AT or FW_MAP_OVER. Otherwise the highest free range is taken.
     */
    size_t address;
    size_t size;
    uint32_t rights;
    uint32_t flags;
    /**
     * NULL for private memory that starts as zeroes.
     */
    struct fw_object *object;
    uint64_t offset;
} fw_area;

/**
 * What one process may take. A child starts with its parent's.
 */
typedef struct fw_limits {
    /**
     * 0 for 65,536.
     */
    size_t areas;
    /**
     * Of resident pages and page tables; 0 for no limit.
     */
    uint64_t bytes;
    /**
     * A fault takes only a small page.
     */
    bool no_huge_pages;
} fw_limits;

/**
 * The figures of one process.
 */
typedef struct fw_process_stats {
    uint64_t areas;
    uint64_t mapped_bytes;
    /**
     * Without those of fw_object_physical.
     */
    uint64_t resident_frames;
    /**
     * Those of them that are in a shared area, or have another holder.
     */
    uint64_t shared_frames;
    uint64_t huge_pages;
    uint64_t table_frames;
} fw_process_stats;

/**
 * Moves one frame for compaction: it copies `from` to `to`, makes all that used the one use the other, flushes
 * the TLBs and returns true. The library then frees `from`. It returns false for a frame that it does not know or
 * cannot move now, as for a process's. No lock is held, and either frame may be freed meanwhile.
 *
 * It is offered single FW_MOVABLE frames that have one reference, and no rule on their place.
 */
typedef bool (*fw_mover)(uint64_t from, uint64_t to, void *context);

/**
 * The allocator's figures. They are exact while no other CPU is using it.
 */
typedef struct fw_stats {
    /**
     * Frames that can be handed out at all: the usable ones, less the allocator's records.
     */
    uint64_t total_frames;
    /**
     * Those that nobody holds.
     */
    uint64_t free_frames;
    /**
     * The most that have been in use at once, counting those in the CPUs' caches.
     */
    uint64_t peak_frames;
    /**
     * The free frames that are in the CPUs' caches.
     */
    uint64_t cached_frames;
    /**
     * The size of the records of the frames.
     */
    uint64_t metadata_bytes;
    /**
     * In live blocks of the heap, by their usable sizes.
     */
    uint64_t heap_used_bytes;
    /**
     * In the frames that the heap holds.
     */
    uint64_t heap_held_bytes;
    /**
     * Requests to the heap that failed.
     */
    uint64_t heap_failures;
    /**
     * Frees of any kind that were refused.
     */
    uint64_t bad_frees;
} fw_stats;

/**
 * A live block of the heap, object of a cache, or run of frames.
 */
typedef struct fw_block {
    /**
     * Physical for frames, else virtual.
     */
    uint64_t address;
    uint64_t size;
    /**
     * "heap", "frames" or the cache's name, with no terminating zero.
     */
    const char *owner;
    size_t owner_length;
    /**
     * What the `task_id` hook said, or 0.
     */
    size_t task;
    /**
     * An address inside each of the calls that allocated it, the innermost first, and then zeroes.
     */
    size_t calls[8];
} fw_block;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * A few words for a status, such as "double free". Never NULL.
 *
 * Handler: yes.
 */
const char *fw_status_text(int status);

/**
 * The kind for a type number of E820, PVH, Multiboot or Multiboot2. An unknown one is reserved.
 *
 * Handler: yes.
 */
uint32_t fw_kind_from_e820(uint32_t type_number);

/**
 * The kind for the `Type` and `Attribute` of an entry in the map from ExitBootServices. Boot services'
 * memory is FW_BOOTLOADER_RECLAIMABLE; the loader's code and data hold the running image, and are
 * reserved. So is memory that is special-purpose, that runtime services use, or that cannot be cached.
 *
 * Handler: yes.
 */
uint32_t fw_kind_from_uefi(uint32_t type_number,
                           uint64_t attributes);

/**
 * The kind for the type of a Limine memory map entry.
 *
 * Handler: yes.
 */
uint32_t fw_kind_from_limine(uint64_t type_number);

/**
 * Starts the allocator, on one CPU. The regions may overlap and come in any order; the least usable
 * kind wins. What they leave usable must be RAM that nothing else uses, so add the kernel, its stack
 * and its page tables as FW_RESERVED. Both arguments are copied, and may themselves lie in usable RAM.
 *
 * FW_TOO_MANY for over FW_MAX_REGIONS. FW_NO_MEMORY if there is no usable RAM, or too little is
 * mapped for the allocator's records; the print hook is told the figures.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_init(const struct fw_region *regions,
                       size_t count,
                       const struct fw_config *config);

/**
 * As fw_init, but with no heap, whose code and tables a kernel then does without. It works on the map in
 * place, and leaves no meaning in `regions`. The malloc family and fw_cache_create keep the 32 KiB that they
 * have before fw_init; all else is as usual.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_init_frames(struct fw_region *regions,
                              size_t count,
                              const struct fw_config *config);

/**
 * Makes FW_BOOTLOADER_RECLAIMABLE or FW_ACPI_RECLAIMABLE memory usable, once nothing uses it,
 * and gives the number of frames gained. A loader's holds the stack and page tables that it left.
 *
 * Handler: no.
 */
enum fw_status fw_reclaim(uint32_t region_kind, uint64_t *frames);

/**
 * Adds a usable region: hot-plugged RAM, or a ramdisk that was reserved and is no longer needed.
 * Gives the number of frames gained; any that the allocator already has are ignored.
 *
 * Handler: no.
 */
enum fw_status fw_add_ram(const struct fw_region *region, uint64_t *frames);

/**
 * Says that the direct map now covers all RAM below `mapped_below`. It never lowers that limit.
 *
 * Handler: yes.
 */
enum fw_status fw_raise_ceiling(uint64_t mapped_below);

/**
 * Where a physical address is in the direct map. FW_NOT_MAPPED if it lies above the mapped RAM or
 * above every region (on i686, every one that is not FW_RESERVED), or if the pointer would be NULL.
 *
 * Handler: yes.
 */
FW_MUST_USE enum fw_status fw_to_virt(uint64_t address, void **pointer);

/**
 * The physical address of a pointer into the direct map, such as a block from fw_malloc or a cache.
 * FW_NOT_MAPPED for any other, such as a block that was mapped after fw_vm_fall_back.
 *
 * Handler: yes.
 */
FW_MUST_USE enum fw_status fw_to_phys(const void *pointer, uint64_t *address);

/**
 * Sets the hooks that are not NULL, before or after fw_init. The others stay as they are.
 * FW_BAD_ARGUMENT for a `reclaim` that could never run, for want of `may_block`.
 *
 * Handler: yes.
 */
enum fw_status fw_set_hooks(const struct fw_hooks *hooks);

/**
 * Allocates one frame, and gives its physical address.
 *
 * Handler: yes.
 */
FW_MUST_USE enum fw_status fw_frame_alloc(uint32_t flags, uint64_t *address);

/**
 * Frees one frame, or gives up one reference to it. No TLB or device may still reach it through that
 * reference. Like every free, a bad one changes nothing, and also goes to the bad_free hook.
 *
 * Handler: yes.
 */
enum fw_status fw_frame_free(uint64_t address);

/**
 * Allocates a run of contiguous frames, and gives the physical address of the first. No cache is
 * cleaned or invalidated for a device.
 *
 * Handler: yes.
 */
FW_MUST_USE enum fw_status fw_run_alloc(const struct fw_request *request, uint64_t *address);

/**
 * Frees a whole run, or gives up one reference to it.
 *
 * Handler: yes.
 */
enum fw_status fw_run_free(uint64_t address, uint64_t frames);

/**
 * Makes each frame of a run or a huge page an allocation of its own, as with FW_FRAME_BY_FRAME.
 * FW_BUSY if it is shared.
 *
 * Handler: yes.
 */
FW_MUST_USE enum fw_status fw_run_split_each(uint64_t address, uint64_t frames);

/**
 * Frees neighbouring frames that are each an allocation of their own, as with FW_FRAME_BY_FRAME.
 * If any of them is not, none is freed.
 *
 * Handler: yes.
 */
enum fw_status fw_run_free_each(uint64_t address, uint64_t frames);

/**
 * Allocates a page of `size` bytes, such as 2 MiB or 1 GiB: a run that long and that aligned.
 *
 * Handler: yes.
 */
FW_MUST_USE enum fw_status fw_huge_alloc(uint64_t size, uint32_t flags, uint64_t *address);

/**
 * Frees a page of `size` bytes, or gives up one reference to it.
 *
 * Handler: yes.
 */
enum fw_status fw_huge_free(uint64_t address, uint64_t size);

/**
 * Allocates the run at a fixed, aligned address, such as the page where x86's other CPUs start.
 * FW_BUSY if part of it is in use; FW_FOREIGN if part of it is not usable RAM.
 *
 * Handler: yes.
 */
FW_MUST_USE enum fw_status fw_claim(uint64_t address, uint64_t frames);

/**
 * Adds a reference to a frame or a run that the caller holds, as fork does. Each reference is given
 * up by a free, and the last one frees the memory. FW_TOO_MANY at 4,194,303 references; FW_NO_MEMORY
 * if a count of over 16 needs a table, and no frame is free.
 *
 * Handler: yes.
 */
enum fw_status fw_share(uint64_t address);

/**
 * Gives the number of references to a frame or a run. With 1, copy-on-write need not copy.
 *
 * Handler: yes.
 */
FW_MUST_USE enum fw_status fw_holders(uint64_t address, uint32_t *count);

/**
 * Gives each frame of RAM `size` bytes of the kernel's own, like Linux's `struct page`; also RAM that comes
 * later. They start as zeroes, are aligned as a structure of that size needs, and keep their value when
 * the frame is freed. The size is up to FW_FRAME_SIZE. After FW_NO_MEMORY, the call can be repeated with
 * the same size.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_frame_data_init(size_t size);

/**
 * The bytes of the frame that holds a physical address, in constant time and with no lock. NULL before
 * fw_frame_data_init, and perhaps for what is not RAM. The first call for RAM that was added later takes a
 * frame, and gives NULL if there is none.
 *
 * Handler: yes.
 */
FW_MUST_USE
void *fw_frame_data(uint64_t address);

/**
 * Allocates a block that is aligned to 16 bytes, and physically contiguous until fw_vm_fall_back. A size of
 * 0 counts as 1. NULL if memory has run out. Before fw_init, blocks come from 32 KiB inside the library.
 *
 * Handler: yes.
 */
FW_MUST_USE
void *fw_malloc(size_t size);

/**
 * As fw_malloc, for a zeroed array. NULL also if the product overflows.
 *
 * Handler: yes.
 */
FW_MUST_USE void *fw_calloc(size_t count, size_t size);

/**
 * As fw_malloc, with an alignment. NULL also if that is not a power of two.
 *
 * Handler: yes.
 */
FW_MUST_USE void *fw_aligned_alloc(size_t align, size_t size);

/**
 * Resizes a block, or with NULL allocates one. A size of 0 frees a block, and gives NULL. A block that
 * moves is aligned only to 16 bytes. NULL if memory has run out, and the block is then unchanged. If
 * this is no live block the program stops, unless there is a `bad_free` hook.
 *
 * Handler: yes.
 */
FW_MUST_USE
void *fw_realloc(void *block,
                 size_t size);

/**
 * Frees a block. As in C, NULL is no error.
 *
 * Handler: yes.
 */
enum fw_status fw_free(void *block);

/**
 * Gives the number of bytes of a block that may be used: at least what was asked for.
 *
 * Handler: yes.
 */
FW_MUST_USE enum fw_status fw_usable_size(const void *block, size_t *size);

/**
 * Creates a cache for objects of `size` bytes. `align` is a power of two, or 0 for 16. The name,
 * which is copied, is for fw_report: UTF-8, of at most FW_MAX_NAME bytes.
 *
 * Handler: yes.
 */
FW_MUST_USE
enum fw_status fw_cache_create(const char *name,
                               size_t size,
                               size_t align,
                               struct fw_cache **cache);

/**
 * Allocates an object, which is not zeroed.
 *
 * Handler: yes.
 */
FW_MUST_USE enum fw_status fw_cache_alloc(struct fw_cache *cache, void **object);

/**
 * Frees an object of this cache. As for fw_free, NULL is no error.
 *
 * Handler: yes.
 */
enum fw_status fw_cache_free(struct fw_cache *cache, void *object);

/**
 * Gives a cache's figures.
 *
 * Handler: yes.
 */
enum fw_status fw_cache_get_stats(const struct fw_cache *cache, struct fw_cache_stats *stats);

/**
 * Destroys a cache that no other CPU is using. FW_BUSY while it has live objects.
 *
 * Handler: no.
 */
enum fw_status fw_cache_destroy(struct fw_cache *cache);

/**
 * Starts the kernel's address space, after fw_init and on one CPU. Every mapping in it has an
 * unmapped page on each side. Each top-level entry over the range is filled now, so an address space
 * that copies those entries afterwards sees every later mapping.
 *
 * FW_BAD_ARGUMENT also if there are several CPUs, and the `interrupt_cpu` hook is needed but not set, or if
 * that is set without `cpu_id`. On RISC-V without that hook, it calls the SBI.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_vm_init(const struct fw_vm_config *config);

/**
 * Flushes the running CPU's TLB if another has asked for that. The last CPU to do so frees the memory that
 * waited. It never waits. Call it from the handler of the `interrupt_cpu` hook's interrupt.
 *
 * With that hook, these calls wait for the other CPUs: fw_vm_init, fw_vm_flush, fw_vm_free of a mapping,
 * those that change a memory type, a seal or a process, and on RISC-V each that maps. If a lock is held across one of them, a CPU that spins on that lock with
 * interrupts masked calls this in its loop.
 *
 * Handler: yes.
 */
void fw_vm_serve(void);

/**
 * From now on the malloc family maps scattered frames for a block of more than one page when no run is
 * at hand, or when that spares the direct map. Such a block is not fit for DMA.
 *
 * Handler: yes.
 */
void fw_vm_fall_back(void);

/**
 * Allocates a zeroed block of pages, from frames that need not be contiguous.
 *
 * Handler: yes.
 */
FW_MUST_USE enum fw_status fw_vmalloc(size_t size, void **block);

/**
 * Allocates a stack of `size` bytes, rounded up to pages and not zeroed, above an unmapped guard of
 * 64 KiB. Gives its lowest address. `id` is for fw_stack_guard_at.
 *
 * Handler: yes.
 */
FW_MUST_USE enum fw_status fw_stack_alloc(size_t size, uint64_t id, void **bottom);

/**
 * Gives the id of the stack that has overflowed, for the address of a page fault. FW_FOREIGN if that
 * is in no stack's guard.
 *
 * Handler: yes, even after a fault inside the library.
 */
FW_MUST_USE
enum fw_status fw_stack_guard_at(size_t address,
                                 uint64_t *id);

/**
 * Maps `size` bytes of a device's registers, uncached. They may start and end anywhere.
 * FW_BAD_ARGUMENT if their pages hold RAM that the library manages, or lie beyond the page tables' reach.
 *
 * Handler: yes.
 */
FW_MUST_USE
enum fw_status fw_map_device(uint64_t address,
                             uint64_t size,
                             void **registers);

/**
 * Maps `count` frames one after the other, FW_READ_WRITE or FW_READ_ONLY. They stay the caller's, who
 * holds them until the mapping is freed.
 *
 * Handler: yes.
 */
FW_MUST_USE
enum fw_status fw_map_frames(const uint64_t *frames,
                             size_t count,
                             uint32_t access,
                             void **pages);

/**
 * Frees a block, a stack or a mapping, by the pointer that was given for it. NULL is no error. A
 * mapping has left every TLB when this returns. For a block or a stack it does not wait: their frames come
 * back by themselves.
 *
 * Handler: yes.
 */
enum fw_status fw_vm_free(void *pointer);

/**
 * Waits until no CPU reaches a block that has been freed. Memory comes back without it. Cached stacks
 * stay, unless fw_drain came first.
 *
 * Handler: yes.
 */
void fw_vm_flush(void);

/**
 * On x86, makes entry 1 of this CPU's page attribute table write-combining; elsewhere it does nothing. Call it
 * on each CPU as that starts, and on the first before fw_vm_init. No page may be mapped as write-through.
 *
 * Handler: yes.
 */
void fw_enable_write_combining(void);

/**
 * As fw_map_device, but write-combining; with the kernel's own `map`, FW_DEVICE. If the direct map covers the
 * framebuffer, its pages there become write-combining too, and stay so. It fails as fw_uncached_alloc does.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_map_framebuffer(uint64_t address,
                                  uint64_t size,
                                  void **pixels);

/**
 * As fw_run_alloc, of zeroed RAM for a device that does not look in the caches. The run becomes uncached in the
 * direct map, where fw_to_virt finds it. FW_NOT_SUPPORTED on RISC-V, and if the direct map has it in a page that
 * cannot be split: a top-level entry such as i686's of 4 MiB, or on most AArch64 cores any huge page. For
 * the latter, ask for a whole one.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_uncached_alloc(const struct fw_request *request,
                                 uint64_t *address);

/**
 * Makes such a run ordinary memory again, and frees it. No other call may free it.
 *
 * Handler: no.
 */
enum fw_status fw_uncached_free(uint64_t address, uint64_t frames);

/**
 * As fw_vmalloc, for a module or a JIT. The block is writable until fw_code_seal.
 *
 * Handler: yes.
 */
FW_MUST_USE enum fw_status fw_code_alloc(size_t size, void **block);

/**
 * Makes the block's first `size` bytes, rounded up to pages, executable and read-only, and the rest writable.
 * Every CPU then fetches what was written. The sealed frames become read-only in the direct map too, where that
 * can be split.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_code_seal(void *block,
                            size_t size);

/**
 * Frees such a block, sealed or not. NULL is no error.
 *
 * Handler: no.
 */
enum fw_status fw_code_free(void *block);

/**
 * Makes `size` bytes of zeroes, to share between processes. A page is taken when one first touches it.
 *
 * Handler: yes.
 */
FW_MUST_USE
enum fw_status fw_object_anonymous(uint64_t size,
                                   struct fw_object **object);

/**
 * Makes `size` bytes whose pages `pager` supplies. They may be mapped with `most_rights`; a private area may be
 * writable in any case. If this fails, `release` is not called.
 *
 * Handler: yes.
 */
FW_MUST_USE
enum fw_status fw_object_paged(struct fw_pager *pager,
                               uint64_t size,
                               uint32_t most_rights,
                               struct fw_object **object);

/**
 * Makes an object of whole pages that the kernel holds until no process maps them, such as a run, a device
 * or a program in the boot image. `memory_type` is FW_READ_WRITE for ordinary memory, FW_DEVICE, FW_WRITE_COMBINING
 * or FW_UNCACHED; every other mapping of the pages has the same. Only ordinary memory where a process's
 * own pages may lie can be mapped privately or copied.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_object_physical(uint64_t address,
                                  uint64_t size,
                                  uint32_t memory_type,
                                  uint32_t most_rights,
                                  struct fw_object **object);

/**
 * Gives up the kernel's handle, once. The areas that map the object keep it. NULL is no error.
 *
 * Handler: no.
 */
enum fw_status fw_object_release(struct fw_object *object);

/**
 * Gives each process `size` bytes of addresses at `start`, after fw_vm_init; with 64 bits, in the lower half. The
 * running page tables are the kernel's: each process gets their top-level entries as they are now, but for those over this
 * range. From now on only fw_process_activate loads other tables, and `cpu_id` must be exact.
 *
 * FW_BUSY if the kernel or its direct map lies under those entries, of which one reaches 512 GiB on x86-64,
 * 1 GiB with Sv39 or PAE, and 4 MiB with two levels. FW_BAD_ARGUMENT also for several CPUs without `cpu_id`.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_processes_init(size_t start,
                                 size_t size);

/**
 * Moves the private pages of processes, running or not, until that many 2 MiB pages are free or nothing
 * more can be gained. Returns how many are free.
 *
 * Handler: no.
 */
uint64_t fw_processes_compact(uint64_t huge_pages);

/**
 * Makes an address space with nothing in it.
 *
 * Handler: no.
 */
FW_MUST_USE enum fw_status fw_process_create(struct fw_process **process);

/**
 * Makes a process with the same areas and contents. The two share each private page until either writes.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_process_fork(struct fw_process *parent,
                               struct fw_process **child);

/**
 * Gives all of it back, after the last other call on it. If the running CPU has it loaded, that goes to the
 * kernel's tables. If another has, one frame stays until that CPU activates another process. NULL is no error.
 *
 * Handler: no.
 */
enum fw_status fw_process_destroy(struct fw_process *process);

/**
 * Loads its tables on the running CPU, or with NULL the kernel's own. It never waits.
 *
 * Handler: yes.
 */
enum fw_status fw_process_activate(struct fw_process *process);

/**
 * Makes an area, and gives its address. No page is taken until it is touched. FW_FORBIDDEN if the object does
 * not allow it, and FW_TOO_MANY at the limit on areas.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_process_map(struct fw_process *process,
                              const struct fw_area *area,
                              size_t *address);

/**
 * Unmaps a range, passing over holes. When it returns, no thread reaches that. It can lack memory only if it
 * splits an area or a huge page.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_process_unmap(struct fw_process *process,
                                size_t address,
                                size_t size);

/**
 * Gives a range new rights. FW_UNMAPPED if it has a hole.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_process_protect(struct fw_process *process,
                                  size_t address,
                                  size_t size,
                                  uint32_t new_rights);

/**
 * Grows or shrinks a heap of zeroed, writable memory, as `brk` does. Neither end need be on a page.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_process_move_break(struct fw_process *process,
                                     size_t old_end,
                                     size_t new_end);

/**
 * Resolves a page fault: after FW_OK, return to the instruction. `access` is the right that it needed.
 * Otherwise FW_UNMAPPED, FW_FORBIDDEN, FW_NO_MEMORY, or from a pager FW_UNAVAILABLE.
 *
 * Handler: yes, that of the fault, unless a pager is to sleep.
 */
FW_MUST_USE
enum fw_status fw_process_fault(struct fw_process *process,
                                size_t address,
                                uint32_t access);

/**
 * Reads bytes of a process, which need not be loaded. It never faults, and fails as fw_process_fault does.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_process_copy_from(struct fw_process *process,
                                    size_t address,
                                    void *buffer,
                                    size_t size);

/**
 * As fw_process_copy_from, up to and with the first zero. FW_TOO_MANY if `size` bytes have none.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_process_copy_string(struct fw_process *process,
                                      size_t address,
                                      char *buffer,
                                      size_t size);

/**
 * Writes bytes of a process, in the same way. If it fails it has written none, unless another thread changed
 * the range. To load a program, map it writable, copy, and protect it.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_process_copy_to(struct fw_process *process,
                                  size_t address,
                                  const void *buffer,
                                  size_t size);

/**
 * Replaces its limits. What it has beyond them stays.
 *
 * Handler: no.
 */
enum fw_status fw_process_set_limits(struct fw_process *process, const struct fw_limits *limits);

/**
 * Gives its figures, in time in its pages.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_process_get_stats(struct fw_process *process,
                                    struct fw_process_stats *stats);

/**
 * Has the low_memory hook called each time free memory falls below `frames`; 0 turns that off.
 *
 * Handler: yes.
 */
void fw_set_watermark(uint64_t frames);

/**
 * Keeps that many frames for requests with FW_CRITICAL, and gives the number kept, which is less
 * only if there is less memory.
 *
 * Handler: yes.
 */
enum fw_status fw_set_emergency_reserve(uint64_t frames, uint64_t *kept);

/**
 * Sets aside that many pages of `size` bytes, or changes their number, and gives the number kept. Only a
 * request for exactly one such page gets them, when no other is free. A short reserve is topped up by frees
 * and by fw_tick. The size is a power of two from 2 MiB, and one of the first three that are ever reserved.
 *
 * Handler: yes.
 */
enum fw_status fw_set_huge_reserve(uint64_t size,
                                   uint64_t pages,
                                   uint64_t *kept);

/**
 * Moves the kernel's own frames until that many 2 MiB pages are free or nothing more can be gained, and gives
 * the number that are free. It takes time in the frames of the partly used ones.
 *
 * Handler: no.
 */
enum fw_status fw_compact(uint64_t huge_pages,
                          fw_mover mover,
                          void *context,
                          uint64_t *free_huge_pages);

/**
 * As fw_run_alloc, but before it fails it has `mover` empty one range that suits the request. The caller holds
 * no lock that `mover` takes. Not with FW_FRAME_BY_FRAME.
 *
 * Handler: no.
 */
FW_MUST_USE
enum fw_status fw_run_alloc_compacting(const struct fw_request *request,
                                       fw_mover mover,
                                       void *context,
                                       uint64_t *address);

/**
 * Gives back cached frames, and half of what the heap has not used since the last tick. Call it every second or so.
 *
 * Handler: yes.
 */
void fw_tick(void);

/**
 * Returns all that is cached to the free frames. A request does this itself before it fails.
 *
 * Handler: yes.
 */
void fw_drain(void);

/**
 * Empties the caches of one CPU, from any CPU: for one that goes offline.
 *
 * Handler: yes.
 */
void fw_drain_cpu(uint32_t cpu);

/**
 * Gives the allocator's figures.
 *
 * Handler: yes.
 */
enum fw_status fw_get_stats(struct fw_stats *stats);

/**
 * Prints tables of the zones, the heap and the caches. FW_BAD_ARGUMENT if there is no print hook.
 *
 * Handler: yes, if it may call the print hook.
 */
enum fw_status fw_report(void);

/**
 * Checks every record against every other, to hunt a stray write. On FW_CORRUPT the print hook is
 * told what is wrong. It takes time in the size of memory, and no other CPU may allocate meanwhile.
 *
 * Handler: no.
 */
FW_MUST_USE enum fw_status fw_validate(void);

/**
 * Makes the nth allocating call from now fail for want of memory, on whichever CPU; 0 for none. That call
 * changes nothing, and reaches no hook. Returns how many calls the last setting had left, so 0 if it struck.
 *
 * These count: the malloc family but for a free, fw_vmalloc, fw_process_fork, fw_process_map, fw_process_fault,
 * a break that grows, and all that make an object or are named for `alloc`, `create` or `fw_map`.
 *
 * Handler: yes.
 */
size_t fw_fail_nth(size_t nth);

/**
 * Checks the red zones of all live blocks and objects, and those in quarantine, in short steps. On
 * FW_CORRUPT the print hook has had the report, and another call finds the next damage.
 *
 * This and the other fw_debug calls give FW_NOT_SUPPORTED unless the library was built with `--debug`.
 * That one also prints a report on each bad free.
 *
 * Handler: yes, if it may call the print hook.
 */
enum fw_status fw_debug_check(void);

/**
 * Takes all that is live now out of fw_debug_leaks.
 *
 * Handler: yes.
 */
enum fw_status fw_debug_mark(void);

/**
 * Prints the blocks, objects and frames that were allocated since the mark and are still live, by site or
 * by task, the largest group first. FW_BAD_ARGUMENT if there is no print hook.
 *
 * Handler: yes, if it may call the print hook.
 */
enum fw_status fw_debug_leaks(bool by_task);

/**
 * Calls `visit` for all that is live, with no lock held. FW_CORRUPT if an overwritten header hides some.
 *
 * Handler: yes.
 */
enum fw_status fw_debug_walk(void (*visit)(const struct fw_block *block, void *context),
                             void *context);

/**
 * From now on about one block of the malloc family in `one_in` lies against an unmapped page, and is unmapped
 * when it is freed; 0 ends that. It needs fw_vm_init, and implies fw_vm_fall_back. No such block is fit for DMA.
 *
 * Handler: yes.
 */
enum fw_status fw_debug_guard(uint32_t one_in);

/**
 * Prints the report on a page fault at `address`, by the instruction at `instruction`. FW_FOREIGN if no
 * guarded block is there.
 *
 * Handler: yes, if it may call the print hook.
 */
enum fw_status fw_debug_fault(size_t address,
                              size_t instruction);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FRAMEWRIGHT_H */
