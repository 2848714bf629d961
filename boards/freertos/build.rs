//! Compiles FreeRTOS on the firmware heap, and beside it `heap_4.c` under other names.

#[path = "../c_library.rs"]
mod c_library;
#[path = "../freertos_source.rs"]
mod freertos_source;

use std::path::PathBuf;

const HEAP: &str = "../../c/freertos/heap_framewright.c";
/// What both heaps define, and the function of `settings.c`.
const NAMES: [&str; 10] = [
    "check_settings",
    "pvPortCalloc",
    "pvPortMalloc",
    "vPortFree",
    "vPortGetHeapStats",
    "vPortHeapResetState",
    "vPortInitialiseBlocks",
    "xPortGetFreeHeapSize",
    "xPortGetMinimumEverFreeHeapSize",
    "xPortResetHeapMinimumEverFreeHeapSize",
];

fn main() {
    let kernel = freertos_source::find().expect("Cargo finds freertos-next");
    let port = kernel.join("portable/GCC/ARM_CM0");
    let mut build = c_library::compiler();
    build.include("src").include("../../c/board").include(kernel.join("include")).include(&port);

    let mut peer = build.clone();
    for name in NAMES {
        peer.define(name, &*format!("heap_4_{name}"));
    }
    peer.out_dir(PathBuf::from(std::env::var_os("OUT_DIR").expect("Cargo sets it")).join("peer"));
    peer.file(kernel.join("portable/MemMang/heap_4.c")).file("src/settings.c").compile("peer");

    build.files(["list.c", "queue.c", "tasks.c", "timers.c"].map(|file| kernel.join(file)));
    build.files(["port.c", "portasm.c"].map(|file| port.join(file)));
    build.files([HEAP, "src/application.c", "src/settings.c"]).compile("freertos");
    for path in [HEAP, "src"] {
        println!("cargo::rerun-if-changed={path}");
    }
    c_library::link(true);
}
