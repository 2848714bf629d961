/* Multiboot 1, as with GRUB's `multiboot` and QEMU's -kernel. The map is an E820 table. */
#include "kernel.h"

enum { HAS_MODULES = 1 << 3, HAS_MAP = 1 << 6 };

struct information {
    uint32_t flags, lower_kib, upper_kib, boot_device, command_line, module_count, modules;
    uint32_t symbols[4], map_size, map;
};

struct __attribute__((packed)) entry {
    uint32_t entry_size; /* of what follows it */
    uint64_t start, size;
    uint32_t type;
};

struct module {
    uint32_t start, end, command_line, reserved;
};

size_t loader_map(uint32_t start_info, fw_region *regions, size_t room) {
    const struct information *info = mapped(start_info);
    if (!(info->flags & HAS_MAP)) return 0;

    size_t count = 0;
    for (uint32_t done = 0; done < info->map_size;) {
        if (count == room) return 0;
        const struct entry *entry = mapped(info->map + done);
        uint32_t kind = fw_kind_from_e820(entry->type);
        regions[count++] = (fw_region){.start = entry->start, .size = entry->size, .kind = kind};
        done += sizeof entry->entry_size + entry->entry_size;
    }
    /* The loader calls its modules usable. */
    uint32_t left = info->flags & HAS_MODULES ? info->module_count : 0;
    if (room - count < left) return 0;
    for (const struct module *module = mapped(info->modules); left > 0; left--, module++)
        regions[count++] = reserved(module->start, module->end);
    return count;
}
