/* PVH, as with QEMU's -kernel. The map is an E820 table. */
#include "kernel.h"

struct start_info {
    uint32_t magic, version, flags, module_count;
    uint64_t modules, command_line, rsdp, map;
    uint32_t map_entries;
};

struct entry {
    uint64_t start, size;
    uint32_t type, reserved;
};

struct module {
    uint64_t start, size, command_line, reserved;
};

size_t loader_map(uint32_t start_info, fw_region *regions, size_t room) {
    const struct start_info *info = mapped(start_info);
    if (info->magic != 0x336ec578 || info->version < 1) return 0;
    if (room < (size_t)info->map_entries + info->module_count) return 0;

    size_t count = 0;
    const struct entry *entry = mapped(info->map);
    for (uint32_t left = info->map_entries; left > 0; left--, entry++) {
        uint32_t kind = fw_kind_from_e820(entry->type);
        regions[count++] = (fw_region){.start = entry->start, .size = entry->size, .kind = kind};
    }
    /* The loader calls its modules usable. */
    const struct module *module = mapped(info->modules);
    for (uint32_t left = info->module_count; left > 0; left--, module++)
        regions[count++] = reserved(module->start, module->start + module->size);
    return count;
}
